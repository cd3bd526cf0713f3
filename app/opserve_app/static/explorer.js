// The convolution explorer. The server applies every rule; this only reads the form and shows replies.

import { postForJson } from "./api.js";
import { $, count, element, showCode, showFacts, showNotes } from "./dom.js";
import { showGrids } from "./grids.js";

const SMALL = { input_shape: "1, 8, 8, 4", filter_shape: "3, 3, 4, 16" };
const PRESETS = {
  "SAME at stride 2": { ...SMALL, strides: "2", padding: "SAME" },
  "PyTorch’s padding=1": { ...SMALL, strides: "2", paddings: "1" },
  "VALID drops an edge": { ...SMALL, strides: "2", padding: "VALID" },
  "Dilated SAME": { ...SMALL, dilations: "2", padding: "SAME" },
  "Stride past the filter": { ...SMALL, filter_shape: "1, 1, 4, 16", strides: "2", padding: "SAME" },
  "ResNet’s first layer": { input_shape: "1, 224, 224, 3", filter_shape: "7, 7, 3, 64", strides: "2", padding: "SAME" },
  Depthwise: { ...SMALL, filter_shape: "3, 3, 1, 4", groups: "4", padding: "SAME" },
};

const form = $("#layer");
const controls = [...form.elements];
const queryOf = (fields) => new URLSearchParams([...new URLSearchParams(fields)].sort()).toString();
let latest = 0;

/** Reads 1,2 and 1x2 and (1, 2). Anything else goes as typed, for the server to describe. */
function readNumbers(name, typed) {
  const text = typed.replaceAll("(", "[").replaceAll(")", "]").replace(/(?<=\d)\s*[x×\s]\s*(?=\d)/g, ",");
  try {
    const list = JSON.parse(`[${text.replace(/,\s*(?=]|$)/g, "")}]`);
    return list.length === 1 && (Array.isArray(list[0]) || !name.endsWith("_shape")) ? list[0] : list;
  } catch {
    return typed;
  }
}

function readForm() {
  for (const [name, padding] of [["explicit_paddings", "EXPLICIT"], ["paddings", ""]]) {
    form.elements[name].parentElement.hidden = form.elements.padding.value !== padding;
  }
  return controls.filter((control) => control.value.trim() && !control.parentElement.hidden);
}

function clientCall({ input_shape, filter_shape, bias_shape, ...attributes }) {
  const array = (name, shape) => `${name} = np.ones(${JSON.stringify(shape)}, np.float32)\n`;
  const named = Object.entries(attributes).map(([name, value]) => `${name}=${JSON.stringify(value)}`);
  return (
    "import numpy as np\nimport opserve\n\n" +
    array("x", input_shape) + array("w", filter_shape) + (bias_shape ? array("b", bias_shape) : "") +
    `with opserve.Client(${JSON.stringify(new URL(".", location).href)}) as client:\n` +
    `    y = client.conv(${["x", "w", ...(bias_shape ? ["bias=b"] : []), ...named].join(", ")})\n`
  ).replaceAll("=null", "=None");
}

function curlCall(request) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return `curl ${quoted(new URL("v1/conv/explain", location).href)} \\\n  -d ${quoted(JSON.stringify(request))}\n`;
}

function showAnswer(request, answer) {
  showFacts($("#facts"), {
    "Output shape": answer.output_shape.join(" × "),
    "Pads, before + after": answer.pads.map((pair) => pair.join(" + ")).join(",  "),
    Operations: count(answer.flops),
  });
  showGrids(answer);
  showNotes($("#notes"), answer.notes);
  $("#notes-card").hidden = !answer.notes.length;
  const { tensorflow, pytorch, paddle, onnx } = answer.equivalents;
  showCode($("#code"), {
    TensorFlow: tensorflow, PyTorch: pytorch, Paddle: paddle, ONNX: onnx,
    Client: clientCall(request), curl: curlCall(request),
  });
}

function showError(error) {
  $("#layer-error")?.remove();
  $("#answer").classList.toggle("stale", Boolean(error));
  $("#answer").inert = Boolean(error);
  const culprit = controls.find((control) => control.name === error?.field?.split("[")[0]);
  for (const control of controls) {
    control.ariaInvalid = control === culprit;
    control.setAttribute("aria-describedby", control === culprit ? "layer-error" : "");
  }
  const message = error && element("p", { id: "layer-error", class: "error", role: "alert" }, error.message);
  if (error) (culprit?.parentElement ?? form.lastElementChild).after(message);
}

async function update() {
  const filled = readForm();
  const query = queryOf(filled.map((control) => [control.name, control.value]));
  history.replaceState(null, "", ($("#conv-link").href = `#conv?${query}`));
  for (const chip of $("#presets").children) chip.ariaPressed = queryOf(PRESETS[chip.textContent]) === query;
  const value = (control) => (control.tagName === "SELECT" ? control.value : readNumbers(control.name, control.value));
  const request = Object.fromEntries(filled.map((control) => [control.name, value(control)]));
  const turn = ++latest;
  const outcome = await postForJson("v1/conv/explain?int64=string", JSON.stringify(request)).catch((error) => error);
  if (turn !== latest) return;
  showError(outcome instanceof Error ? outcome : null);
  if (!(outcome instanceof Error)) showAnswer(request, outcome);
}

export function openExplorer(query) {
  const state = new URLSearchParams(query || Object.values(PRESETS)[0]);
  for (const control of controls) control.value = state.get(control.name) ?? "";
  update();
}

form.oninput = update;
form.onsubmit = (event) => event.preventDefault();
$("#presets").append(
  ...Object.entries(PRESETS).map(([name, fields]) =>
    element("button", { onclick: () => (location.hash = `conv?${queryOf(fields)}`) }, name),
  ),
);
