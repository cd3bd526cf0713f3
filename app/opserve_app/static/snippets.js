// The explorer's layer as calls to this server.

import { storedKey } from "./api.js";

const PYTHON_WORDS = { null: "None", true: "True", false: "False" };
const python = (value) => JSON.stringify(value).replace(/\b(null|true|false)\b/g, (word) => PYTHON_WORDS[word]);

export function clientCall(op, { input_shape, filter_shape, bias_shape, ...attributes }) {
  const shapes = Object.entries({ x: input_shape, w: filter_shape, b: bias_shape }).filter(([, shape]) => shape);
  const arrays = shapes.map(([name, shape]) => `${name} = np.ones(${python(shape.map((size) => size ?? 1))}, np.float32)\n`);
  const operands = shapes.map(([name]) => (name === "b" ? "bias=b" : name));
  const named = Object.entries(attributes).map(([name, value]) => `${name}=${python(value)}`);
  const [imports, key] = storedKey() ? ["import os\n", ', api_key=os.environ["OPSERVE_API_KEY"]'] : ["", ""];
  return (
    `${imports}import numpy as np\nimport opserve\n\n${arrays.join("")}` +
    `with opserve.Client(${JSON.stringify(new URL(".", location).href)}${key}) as client:\n` +
    `    y = client.${op}(${[...operands, ...named].join(", ")})\n`
  );
}

export function curlCall(op, request) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = storedKey() ? ['-H "Authorization: Bearer $OPSERVE_API_KEY"'] : [];
  const url = new URL(`v1/${op}/explain`, location).href;
  return `${[`curl ${quoted(url)}`, ...key, `-d ${quoted(JSON.stringify(request))}`].join(" \\\n  ")}\n`;
}
