// Shows the tool that the address names.

import { $ } from "./dom.js";
import { acceptDrops } from "./files.js";
import { openExplorer } from "./explorer.js";
import { openModels } from "./models.js";
import { openFiles } from "./viewer.js";

const TOOLS = { models: openModels, conv: openExplorer, tfrecord: () => {} };

function route() {
  const [, name, query] = location.hash.match(/^#?([^?]*)\??(.*)/);
  const shown = Object.hasOwn(TOOLS, name) ? name : "conv";
  for (const tool of Object.keys(TOOLS)) {
    $(`#${tool}`).hidden = tool !== shown;
    $(`#${tool}-link`).ariaCurrent = tool === shown ? "page" : null;
  }
  TOOLS[shown](query);
}

acceptDrops(document.documentElement, (files) => {
  if (!$("#models").hidden) return; // it missed its model, and is hardly a TFRecord file
  location.hash = "tfrecord";
  openFiles(files);
});
addEventListener("hashchange", route);
route();
