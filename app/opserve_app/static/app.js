// Shows the tool that the address names.

import { $ } from "./dom.js";
import { openExplorer } from "./explorer.js";
import "./viewer.js";

function route() {
  const [name, query] = location.hash.slice(1).split("?");
  const shown = name === "tfrecord" ? name : "conv";
  for (const tool of ["conv", "tfrecord"]) {
    $(`#${tool}`).hidden = tool !== shown;
    $(`#${tool}-link`).ariaCurrent = tool === shown ? "page" : null;
  }
  if (shown === "conv") openExplorer(query);
}

addEventListener("hashchange", route);
route();
