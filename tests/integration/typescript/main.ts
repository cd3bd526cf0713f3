// A client that is generated from /openapi.json. It prints what the server at argv[2] answers.

import createClient from "openapi-fetch";
import type { components, paths } from "./opserve.js";

type Step = components["schemas"]["StepForm"];

const client = createClient<paths>({ baseUrl: process.argv[2] });

const conv = await client.POST("/v1/conv", {
  body: { input: [[[1], [2], [3], [4]]], filter: [[[1]], [[10]], [[100]]], padding: "SAME", strides: 2 },
});
if (conv.error) throw new Error(conv.error.error);
const shape: number[] = conv.data.output.shape;

const steps: Step[] = [
  { name: "halves", op: "affine", input: [1.0, 3.5, 5.5], scale: 0.5 },
  { name: "whole", op: "round", input: { from: "halves" } },
  { name: "net", op: "model", model: "times", inputs: { x: [1, 2] } },
];
const pipeline = await client.POST("/v1/pipeline", { body: { steps, outputs: ["whole"] } });

const bytes = Buffer.alloc(4);
bytes.writeFloatLE(1.5);
const run = await client.POST("/v1/models/{name}:run", {
  params: { path: { name: "times" } },
  body: { inputs: { x: { dtype: "float32", shape: [1], b64: bytes.toString("base64") } } },
});

const lost = await client.POST("/v1/round", {
  body: { input: { dtype: "float32", shape: [1], sha256: "0".repeat(64) } },
});

export const refusedByTheCompiler: Step[] = [
  // @ts-expect-error: a convolution needs its filter
  { name: "a", op: "conv", input: [] },
  // @ts-expect-error: a field of another op
  { name: "b", op: "round", input: [], strides: 2 },
];

console.log(JSON.stringify({
  shape,
  conv: conv.data.output.data,
  pipeline: pipeline.data?.outputs.whole,
  run: run.data?.outputs.y.data,
  lost: [lost.response.status, lost.error?.missing],
}));
