// A model's outputs: scores as bars, and anything else as its range and its values.

import { element, muted, range, short } from "./dom.js";
import { listed, valueOf } from "./values.js";

const BEST = 5;
const MOST_ROWS = 8;
const MOST_BARS = 20;

export const typeText = (type) => (type ? `${type.dtype}[${type.shape.map((size) => size ?? "?").join(", ")}]` : "unknown");

/** With flat `values`. `reals` is what floats or quantized integers stand for. */
function flattened([name, { dtype, shape, data }], type) {
  const values = [data].flat(Infinity);
  const real = type?.scale ? (value) => (value - type.zero_point) * type.scale : dtype.startsWith("float") && Number;
  return { name, dtype, shape, values, reals: real && values.map(real) };
}

/** The length of a row, if the tensor is a row for each sample and no more. */
function rowLength({ shape }) {
  const long = shape.slice(shape.length > 1 ? 1 : 0).filter((size) => size !== 1);
  return long.length > 1 ? 0 : (long[0] ?? 1);
}

function bars(entries) {
  const sizes = entries.map(([, score]) => Math.abs(score)).filter(Number.isFinite);
  const max = Math.max(1, ...sizes);
  const bar = ([name, score]) => [
    element("dt", {}, name),
    element("dd", {}, element("meter", { max, value: score > 0 ? Math.min(score, max) : 0, "aria-hidden": true }), `${short(score)}`),
  ];
  return element("dl", { class: "bars" }, entries.map(bar));
}

/** Bars for each sample: with their labels, or else the highest with their indices. */
function scoreBars(scores, labels) {
  const length = rowLength(scores);
  const rows = scores.reals.length / length;
  const row = (index) => {
    const own = (values) => values.slice(index * length, (index + 1) * length);
    const names = labels ? own(labels.values).map((value) => value.b64 ?? value) : range(0, length).map((at) => `index ${at}`);
    const entries = own(scores.reals).map((score, at) => [names[at], score]);
    return bars(entries.sort(([, a], [, b]) => b - a).slice(0, labels ? MOST_BARS : BEST));
  };
  const rest = rows > MOST_ROWS ? muted(`and ${rows - MOST_ROWS} more samples`) : [];
  return element("div", { class: "samples" }, range(0, Math.min(rows, MOST_ROWS)).map(row), rest);
}

function spread(reals) {
  const finite = reals.filter(Number.isFinite);
  const least = finite.reduce((a, b) => Math.min(a, b), Infinity);
  const most = finite.reduce((a, b) => Math.max(a, b), -Infinity);
  const sum = finite.reduce((a, b) => a + b, 0);
  const parts = finite.length ? [`${short(least)} to ${short(most)}, mean ${short(sum / finite.length)}`] : [];
  if (finite.length < reals.length) parts.push(`${reals.length - finite.length} not finite`);
  return element("p", {}, parts.join(", "));
}

/** `types` are the model's, which say how an output is quantized. */
export function outputList(outputs, types) {
  const tensors = Object.entries(outputs).map((entry) => flattened(entry, types[entry[0]]));
  const section = (tensor) => {
    const labels = tensors.find((other) => other.dtype === "bytes" && `${other.shape}` === `${tensor.shape}`);
    const hasBars = tensor.reals && rowLength(tensor) > (labels ? 0 : 1);
    return element(
      "article", {},
      element("h3", {}, element("span", { class: "key" }, tensor.name), " ", muted(typeText(tensor))),
      hasBars ? scoreBars(tensor, labels) : tensor.reals?.length > 1 ? spread(tensor.reals) : [],
      element("div", { class: "listed" }, listed(tensor.values, (value) => valueOf(tensor.dtype, value))),
    );
  };
  return element("div", { class: "outputs" }, tensors.map(section));
}
