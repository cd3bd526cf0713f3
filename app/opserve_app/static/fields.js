// The explorer's form. Its state is a URLSearchParams of what was typed, which is also its address.

import { $, element } from "./dom.js";

const AXES = { N: "batch", C: "channels", D: "depth", H: "height", W: "width", L: "length", I: "in", O: "out" };
const TRANSPOSED_AXES = { ...AXES, I: "out", O: "in" }; // its filter is that of the layer which it reverses

export const form = $("#layer");
export const controls = [...form.elements];
export const opOf = (state) => state.get("op") || "conv";

/** Reads 1,2 and 1x2 and (None, 2) and torch.Size([1, 2]). Anything else goes as typed, for the server to describe. */
export function readNumbers(name, typed) {
  const text = typed
    .trim()
    .replace(/^[\w.]+\((\[.*\])\)$|^shape\s*[=:]\s*(.*)$/, "$1$2")
    .replaceAll("(", "[")
    .replaceAll(")", "]")
    .replace(/(?<=[\d?]|None)\s*[x×\s]\s*(?=\d)/g, ",")
    .replace(/None|\?/g, "null")
    .replace(/,\s*(?=]|$)/g, "");
  try {
    const list = JSON.parse(`[${text}]`);
    const value = list.length === 1 && (Array.isArray(list[0]) || !name.endsWith("_shape")) ? list[0] : list;
    return name === "input_shape" && value[0] === -1 ? value.with(0, null) : value;
  } catch {
    return typed;
  }
}

/** All of the state goes to the server, which names what it cannot take. */
export function requestOf(state) {
  const fields = [...state].filter(([name]) => name !== "op");
  return Object.fromEntries(fields.map(([name, typed]) => [name, readNumbers(name, typed)]));
}

function applies(control) {
  const { ops, padding } = control.parentElement.dataset;
  const fitsOp = ops?.split(" ").includes(form.elements.op.value || "conv") ?? true;
  return fitsOp && [undefined, form.elements.padding.value].includes(padding);
}

export function readForm() {
  const filled = controls.filter((control) => control.value.trim() && applies(control));
  return new URLSearchParams(filled.map((control) => [control.name, control.value]));
}

export function fillForm(state) {
  for (const stranger of form.querySelectorAll("option.stranger")) stranger.remove();
  for (const control of controls) {
    const given = state.get(control.name);
    control.value = given === "conv" ? "" : (given ?? "");
    if (control.selectedIndex !== -1) continue;
    if (given) control.append(element("option", { class: "stranger", selected: "" }, given));
    else control.selectedIndex = 0;
  }
}

/** Shows the fields that apply or were given, and which axis each size stands for. */
export function labelForm(state) {
  for (const control of controls) control.parentElement.hidden = !applies(control) && !state.has(control.name);
  const { input_shape, filter_shape } = requestOf(state);
  const rank = Array.isArray(input_shape) ? input_shape.length : 4;
  const spatial = "DHW".slice(-Math.max(rank - 2, 1));
  const name = (field, sizes, format, axes) => {
    const sized = (letter, at) => `${axes[letter] ?? letter} ${(Array.isArray(sizes) && sizes[at]) || "?"}`;
    form.elements[field].nextElementSibling.textContent = [...format].map(sized).join(", ");
  };
  name("input_shape", input_shape, state.get("data_format") || `N${spatial}C`, AXES);
  name("filter_shape", filter_shape, state.get("filter_format") || `${spatial}IO`, opOf(state) === "conv" ? AXES : TRANSPOSED_AXES);
  form.elements.strides.placeholder = opOf(state) === "pool" ? "the window" : "1";
}
