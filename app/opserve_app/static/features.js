// Shows what a file holds: the table of features, and single records.

import { count, element } from "./dom.js";

const MOST_VALUES = 12;
const MOST_CHARACTERS = 160;
const PICTURES = { iVBORw0KGgo: "image/png", "/9j/": "image/jpeg" }; // their signatures, in base64

const span = (least, most) => (least === most ? `${least}` : `${least} to ${most}`);
const muted = (text) => element("span", { class: "muted" }, text);
const short = (number) => (Math.abs(number) < 1000 ? Number(number.toPrecision(4)) : Math.round(number));
const bytesOf = (b64) => Uint8Array.from(atob(b64), (character) => character.charCodeAt(0));

function bytesText(value, longest) {
  if (typeof value !== "string") return `‹${count(atob(value.b64).length)} bytes›`;
  const text = JSON.stringify(value.slice(0, longest + 1));
  return text.length > longest + 2 ? `${text.slice(0, longest)}…` : text;
}

function histogram({ counts, edges }) {
  const tallest = Math.max(...counts);
  const bar = (number, index) => {
    const height = number && Math.max((20 * number) / tallest, 1);
    const title = element("title", {}, `${edges[index]} up to ${edges[index + 1]}: ${count(number)}`);
    return element("rect", { x: index, y: 20 - height, width: 0.85, height }, title);
  };
  const viewBox = `0 0 ${Math.max(counts.length, 8)} 20`;
  const attributes = { class: "histogram", viewBox, preserveAspectRatio: "none", role: "img", "aria-label": "Histogram" };
  return element("svg", attributes, counts.map(bar));
}

function summary(stats) {
  const parts = [];
  if (stats.histogram) {
    const mean = stats.min === stats.max || typeof stats.max === "string" ? [] : [muted(`mean ${short(stats.mean)}`)];
    parts.push(histogram(stats.histogram), element("span", {}, span(stats.min, stats.max)), ...mean);
  }
  if (stats.non_finite) parts.push(muted(`${count(stats.non_finite)} not finite`));
  const telling = (stats.top ?? []).filter((top) => typeof top.value === "string" || top.count > 1);
  for (const { value, count: times } of telling.slice(0, 3)) {
    parts.push(element("span", { class: "top" }, bytesText(value, 28), " ", muted(`×${count(times)}`)));
  }
  if (stats.max_bytes !== null) parts.push(muted(`${span(count(stats.min_bytes), count(stats.max_bytes))} bytes`));
  return parts;
}

export function featureTable(report) {
  const row = ([key, stats]) => {
    const steps = stats.max_steps === null ? "" : `${span(stats.min_steps, stats.max_steps)} step${stats.max_steps === 1 ? "" : "s"} of `;
    const share = Math.floor((1000 * stats.present) / report.records) / 10;
    return element(
      "tr", {},
      element("td", { class: "key" }, key || '""'),
      element("td", {}, stats.dtype ?? muted("no kind")),
      element("td", { "data-label": "present", title: `${count(stats.present)} records` }, `${share}%`),
      element("td", { "data-label": "length" }, steps + span(stats.min_length, stats.max_length)),
      element("td", { class: "values" }, element("div", {}, summary(stats))),
    );
  };
  const rows = [report.features, report.feature_lists].flatMap(Object.entries).map(row);
  const head = ["Feature", "Kind", "Present", "Length", "Values"].map((name) => element("th", {}, name));
  return rows.length ? element("table", {}, element("thead", {}, element("tr", {}, head)), element("tbody", {}, rows)) : "";
}

function bytesValue(value, key) {
  const signature = Object.keys(PICTURES).find((start) => value.b64?.startsWith(start));
  if (!signature) return bytesText(value, MOST_CHARACTERS);
  const src = URL.createObjectURL(new Blob([bytesOf(value.b64)], { type: PICTURES[signature] }));
  const release = () => URL.revokeObjectURL(src);
  return element("img", { src, alt: `The picture in ${key}`, onload: release, onerror: release });
}

function listed(items, show) {
  const nodes = items.slice(0, MOST_VALUES).flatMap((item, index) => [index ? ", " : "", show(item)].flat());
  return items.length > MOST_VALUES ? [...nodes, muted(` … ${count(items.length)} in all`)] : nodes;
}

function featureValues(feature, key) {
  const [[kind, values] = []] = Object.entries(feature);
  if (!values?.length) return [muted(kind ? "empty" : "no kind")];
  return listed(values, (value) => (kind === "bytes" ? bytesValue(value, key) : Object.is(value, -0) ? "-0" : `${value}`));
}

function card(index, entries) {
  const pair = ([key, nodes]) => [element("dt", { class: "key" }, key), element("dd", {}, nodes)];
  return element("article", {}, element("h3", {}, `Record ${count(index)}`), element("dl", {}, entries.flatMap(pair)));
}

export function exampleCard(line, index) {
  const { features, feature_lists = {} } = JSON.parse(line);
  return card(index, [
    ...Object.entries(features).map(([key, feature]) => [key, featureValues(feature, key)]),
    ...Object.entries(feature_lists).map(([key, steps]) => [key, listed(steps, (step) => ["[", ...featureValues(step, key), "]"])]),
  ]);
}

export function rawCard(line, index) {
  const bytes = bytesOf(line);
  const hex = [...bytes.slice(0, 48)].map((byte) => byte.toString(16).padStart(2, "0")).join(" ");
  return card(index, [["bytes", count(bytes.length)], ["start", hex]]);
}
