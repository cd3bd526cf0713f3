// Draws the input and output of an explained layer. Long axes show their ends and the window.

import { $, element } from "./dom.js";
import { axesOf, isRead, isTap, narrowPositions, widePositions, windowEnd, windowStart } from "./windows.js";

const CELL = 20;
const MARGIN = 20;
const STRIP = 3 * CELL; // the height of the depth axis, which is drawn above a plane
const NAMES = ["slice", "row", "column"];
const FORWARD = {
  narrow: "output", wide: "input", subject: "Output", verb: "reads",
  legend: { read: "Input", pad: "Padding", unread: "Never read", tap: "Window" },
};
const TRANSPOSED = {
  narrow: "input", wide: "output", subject: "Input", verb: "adds to",
  legend: { read: "Output", pad: "Cut off", unread: "Only the bias", tap: "Window" },
};

const place = (index) => MARGIN + index * CELL;
const label = (x, y, text, attributes) => element("text", { x, y, ...attributes }, text);

/** Rows and columns are positions, or null for a gap. A lone row may be `undefined`. */
function plane(rows, columns, top, attributesOf) {
  const cell = (row, i, column, j) =>
    element("rect", { x: place(j), y: top + place(i), width: 18, height: 18, rx: 3, ...attributesOf(row, column) });
  return [
    columns.map((at, j) => label(place(j) + 9, top + 11, at === null ? "…" : Math.abs(at) < 1000 || j % 3 === 0 ? at : "")),
    rows.map((at, i) => label(9, top + place(i) + 9, at === null ? "⋮" : (at ?? ""))),
    rows.map((row, i) => columns.map((column, j) => (row === null || column === null ? [] : cell(row, i, column, j)))),
  ];
}

/** `attributesOf` takes a position for each axis, with `undefined` for those that a cell is not part of. */
function draw(svg, positions, attributesOf) {
  const [slices, rows = [undefined], columns] = [undefined, undefined, ...positions].slice(-3);
  const top = slices ? STRIP : 0;
  const nodes = plane(rows, columns, top, (row, column) => attributesOf([undefined, row, column].slice(-positions.length)));
  if (slices) {
    nodes.push(plane([undefined], slices, 0, (_, slice) => attributesOf([slice, undefined, undefined])));
    nodes.push(label(MARGIN, STRIP - 13, "Slices above, and one of them below", { class: "note" }));
  }
  svg.setAttribute("viewBox", `0 0 ${place(Math.max(columns.length, slices?.length ?? 0, 7))} ${top + place(rows.length)}`);
  svg.setAttribute("preserveAspectRatio", "xMinYMin");
  svg.replaceChildren(...nodes.flat(Infinity));
}

function describe(axis, cell, name) {
  if (axis.window === 1) return `${name} ${windowStart(axis, cell)}`;
  const steps = axis.dilation > 1 ? ` in steps of ${axis.dilation}` : "";
  return `${name}s ${windowStart(axis, cell)} to ${windowEnd(axis, cell)}${steps}`;
}

export function showGrids(answer, isTransposed) {
  const [axes, words] = [axesOf(answer, isTransposed), isTransposed ? TRANSPOSED : FORWARD];
  const [wide, narrow] = [$(`#${words.wide}-grid`), $(`#${words.narrow}-grid`)];
  const names = NAMES.slice(-axes.length);
  let chosen = [];

  const onEveryAxis = (cell, test) => axes.every((axis, i) => cell[i] === undefined || test(axis, cell[i], chosen[i]));

  function wideCell(cell) {
    const inside = onEveryAxis(cell, (axis, at) => at >= 0 && at < axis.size);
    const kind = !inside ? "pad" : onEveryAxis(cell, isRead) ? "read" : "unread";
    return { class: onEveryAxis(cell, (axis, at, own) => isTap(axis, own, at)) ? `${kind} tap` : kind };
  }

  const narrowCell = (cell) => ({
    class: onEveryAxis(cell, (_, at, own) => at === own) ? "tap" : "read",
    onpointermove: () => choose(cell),
    onpointerdown: () => choose(cell),
  });

  function choose(cell) {
    const inside = axes.map((axis, i) => Math.max(Math.min(cell[i] ?? chosen[i], axis.out - 1), 0));
    if (`${inside}` === `${chosen}`) return;
    chosen = inside;
    draw(wide, axes.map((axis, i) => widePositions(axis, chosen[i])), wideCell);
    draw(narrow, axes.map((axis, i) => narrowPositions(axis, chosen[i])), narrowCell);
    sliders.forEach((slider, i) => (slider.value = chosen[i]));
    const reads = new Intl.ListFormat("en-GB").format(axes.map((axis, i) => describe(axis, chosen[i], names[i])));
    $("#reading").textContent = `${words.subject} (${chosen.join(", ")}) ${words.verb} ${reads}.`;
  }

  function onKey(event) {
    const moved = (name, by) => names.map((each, i) => chosen[i] + (each === name ? by : 0));
    const target = {
      ArrowUp: moved("row", -1), ArrowDown: moved("row", 1), ArrowLeft: moved("column", -1), ArrowRight: moved("column", 1),
      PageUp: moved("slice", -1), PageDown: moved("slice", 1), Home: [0, 0, 0], End: axes.map((axis) => axis.out),
    }[event.key];
    if (!target) return;
    event.preventDefault();
    choose(target);
  }

  const slide = () => choose(sliders.map((slider) => slider.valueAsNumber));
  const sliders = axes.map((axis) => element("input", { type: "range", min: 0, max: axis.out - 1, oninput: slide }));
  $("#sliders").replaceChildren(...sliders.map((slider, i) => element("label", {}, `${words.subject} ${names[i]}`, slider)));
  $("#input-caption").textContent = `Input, ${answer.input_size.join(" × ")}`;
  $("#output-caption").textContent = `Output, ${answer.output_size.join(" × ")}`;
  $(`#${words.narrow}-caption`).append(". Point at a cell, or use the arrow keys.");
  $("#legend").replaceChildren(...Object.entries(words.legend).map(([kind, text]) => element("li", { class: kind }, text)));
  $("#grids").classList.toggle("transposed", isTransposed);
  Object.assign(wide, { role: "img", onkeydown: null }).removeAttribute("tabindex");
  Object.assign(narrow, { role: "application", onkeydown: onKey, tabIndex: 0 });
  choose(axes.map((axis) => axis.out));
}
