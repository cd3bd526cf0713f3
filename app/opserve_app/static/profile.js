// Where a model's time goes, step by step.

import { element, muted, short, table } from "./dom.js";
import { layerAddress } from "./explorer.js";

const shapesText = (shapes) => shapes.map((shape) => shape.join("×") || "scalar").join(", ");

export function profileTable({ steps, threads, arena_bytes }) {
  const total = steps.reduce((sum, step) => sum + step.seconds, 0);
  const longest = steps.reduce((most, step) => Math.max(most, step.seconds), 0);
  const row = ({ names, kernel, layer, input_shapes, output_shapes, seconds, share_of_peak }) => [
    element("td", { class: "key" }, names.join(" + ")),
    element("td", {}, layer ? element("a", { href: layerAddress(layer), title: "Open in the explorer" }, kernel) : kernel),
    element("td", { class: "shapes", "data-label": "from" }, shapesText(input_shapes)),
    element("td", { class: "shapes", "data-label": "to" }, shapesText(output_shapes)),
    element("td", {}, element("meter", { max: longest, value: seconds, "aria-hidden": true }), ` ${(1e3 * seconds).toFixed(3)} ms`),
    element("td", { "data-label": "of peak" }, share_of_peak === null ? "" : `${Math.round(100 * share_of_peak)}%`),
  ];
  const facts = `${short(1e3 * total)} ms on ${threads} thread${threads > 1 ? "s" : ""}, with an arena of ${short(arena_bytes / 1e6)} MB`;
  return element(
    "div", { class: "profile" },
    element("h3", {}, "Profile ", muted(facts)),
    table(["Steps", "Kernel", "Input", "Output", "Time", "Of peak"], steps.map(row)),
  );
}
