// Draws the input and output of an explained convolution. Long axes show their ends and the window.

import { $, element } from "./dom.js";

const CELL = 20;
const MARGIN = 20;
const WHOLE = 16; // an axis up to this long is drawn in full
const FLAT = { size: 1, window: 1, out: 1, stride: 1, dilation: 1, before: 0, after: 0 };

const range = (first, length) => Array.from({ length: Math.max(length, 0) }, (_, index) => first + index);
const windowStart = (axis, output) => output * axis.stride - axis.before;

function isTap(axis, output, position) {
  const tap = (position - windowStart(axis, output)) / axis.dilation;
  return Number.isInteger(tap) && tap >= 0 && tap < axis.window;
}

function isRead(axis, position) {
  const last = Math.min(Math.floor((position + axis.before) / axis.stride), axis.out - 1);
  const candidates = Math.min(last + 1, axis.dilation, 1000); // further back, the same offsets repeat
  return range(0, candidates).some((back) => isTap(axis, last - back, position));
}

/** The positions to draw from `first` up to `stop`, with null for each stretch that is left out. */
function visible(first, stop, wanted) {
  if (stop - first <= WHOLE) return range(first, stop - first);
  const kept = [...new Set(wanted)].filter((at) => at >= first && at < stop).sort((a, b) => a - b);
  return kept.flatMap((at, index) => (index && at > kept[index - 1] + 1 ? [null, at] : [at]));
}

function inputPositions(axis, output) {
  const taps = [...range(0, Math.min(axis.window, 7)), axis.window - 1];
  const ends = [-axis.before, ...range(-3, 10), ...range(axis.size - 7, 10), axis.size + axis.after - 1];
  const window = taps.map((tap) => windowStart(axis, output) + tap * axis.dilation);
  return visible(-axis.before, axis.size + axis.after, [...ends, ...window]);
}

const outputPositions = (axis, output) => visible(0, axis.out, [...range(0, 4), output, ...range(axis.out - 4, 4)]);

function draw(svg, [rows, columns], attributesOf) {
  const place = (index) => MARGIN + index * CELL;
  const label = (x, y, text) => element("text", { x, y }, text);
  const nodes = [
    ...columns.map((at, i) => label(place(i) + 9, 11, at === null ? "…" : Math.abs(at) < 1000 || i % 3 === 0 ? at : "")),
    ...rows.map((at, i) => label(9, place(i) + 9, rows.length > 1 ? (at ?? "⋮") : "")),
  ];
  rows.forEach((row, i) =>
    columns.forEach((column, j) => {
      if (row === null || column === null) return;
      nodes.push(element("rect", { x: place(j), y: place(i), width: 18, height: 18, rx: 3, ...attributesOf(row, column) }));
    }),
  );
  svg.setAttribute("viewBox", `0 0 ${place(Math.max(columns.length, 7))} ${place(rows.length)}`);
  svg.setAttribute("preserveAspectRatio", "xMinYMin");
  svg.replaceChildren(...nodes);
}

export function showGrids(answer) {
  const all = answer.pads.map(([before, after], i) => ({
    size: answer.input_size[i], window: answer.window[i], out: answer.output_size[i],
    stride: answer.strides[i], dilation: answer.dilations[i], before, after,
  }));
  const axes = [FLAT, ...all].slice(-2);
  const plane = all.length > 2 ? ", one depth slice" : "";
  $("#input-caption").textContent = `Input, ${answer.input_size.join(" × ")}${plane}`;
  $("#output-caption").textContent = `Output, ${answer.output_size.join(" × ")}. Point at a cell.`;
  let chosen = [];

  function inputCell(...cell) {
    const everyAxis = (test) => axes.every((axis, i) => test(axis, cell[i], i));
    const inside = everyAxis((axis, at) => at >= 0 && at < axis.size);
    const kind = !inside ? "pad" : everyAxis(isRead) ? "read" : "unread";
    return { class: everyAxis((axis, at, i) => isTap(axis, chosen[i], at)) ? `${kind} tap` : kind };
  }

  const outputCell = (...cell) => ({
    class: `${cell}` === `${chosen}` ? "tap" : "read",
    onpointermove: () => choose(cell),
    onpointerdown: () => choose(cell),
  });

  function describe(axis, i) {
    const start = windowStart(axis, chosen[i]);
    return `${i ? "columns" : "rows"} ${start} to ${start + (axis.window - 1) * axis.dilation}`;
  }

  function choose(cell) {
    const inside = cell.map((at, i) => Math.max(Math.min(at, axes[i].out - 1), 0));
    if (`${inside}` === `${chosen}`) return;
    chosen = inside;
    draw($("#input-grid"), axes.map((axis, i) => inputPositions(axis, chosen[i])), inputCell);
    draw($("#output-grid"), axes.map((axis, i) => outputPositions(axis, chosen[i])), outputCell);
    const [output, reads] = [chosen, axes.map(describe)].map((parts) => parts.slice(-all.length));
    $("#reading").textContent = `Output (${output.join(", ")}) reads ${reads.join(" and ")}.`;
  }

  $("#output-grid").onkeydown = (event) => {
    const [row, column] = chosen;
    const target = {
      ArrowUp: [row - 1, column], ArrowDown: [row + 1, column], ArrowLeft: [row, column - 1],
      ArrowRight: [row, column + 1], Home: [0, 0], End: [Infinity, Infinity],
    }[event.key];
    if (!target) return;
    event.preventDefault();
    choose(target);
  };
  choose([Infinity, Infinity]);
}
