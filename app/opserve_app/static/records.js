// Single records of a file. The server keeps nothing, so each is found here and sent alone.

import { call } from "./api.js";
import { count, element, muted } from "./dom.js";
import { changedError, read } from "./files.js";
import { bytesValue, listed, valueOf } from "./values.js";

// A record's frame is its length in 8 bytes, a checksum, the record, and another checksum.
const HEAD = 12;
const TAIL = 4;
const BLOCK = 2 ** 18;
const CONVERT = "v1/tfrecord/convert?salvage=true&int64=string";

export class RecordFile {
  #file;
  #plain; // the records without compression: all, or those in the file's first `#unpacked` bytes
  #unpacked;
  #landmarks = [[0, 0]]; // some records' numbers, and where they start

  constructor(file, compression) {
    this.#file = file;
    this.#plain = compression === "none" ? file : new Blob();
    this.#unpacked = this.#plain.size;
  }

  /** A compressed file can be read only from its start. Fourfold steps send that only a few times. */
  async #unpackPast(position, watch) {
    while (this.#plain.size <= position && this.#unpacked < this.#file.size) {
      const size = Math.max(4 * this.#unpacked, 4 * BLOCK);
      this.#plain = await call(`${CONVERT}&format=tfrecord`, this.#file.slice(0, size), watch);
      this.#unpacked = size;
    }
  }

  async #frame(index, watch) {
    let [number, start] = this.#landmarks.findLast(([first]) => first <= index);
    for (;;) {
      await this.#unpackPast(start, watch);
      const block = new DataView(await read(this.#plain.slice(start, start + BLOCK)));
      watch.signal.throwIfAborted();
      if (block.byteLength < HEAD) throw changedError();
      for (const base = start; start - base + HEAD <= block.byteLength; number++) {
        const end = start + HEAD + Number(block.getBigUint64(start - base, true)) + TAIL;
        if (number === index) return this.#plain.slice(start, end);
        start = end;
      }
      if (number > this.#landmarks.at(-1)[0]) this.#landmarks.push([number, start]);
    }
  }

  async card(index, watch) {
    const frame = await this.#frame(index, watch);
    const features = await featuresIn(frame, watch);
    const raw = async () => [[muted("no Example"), bytesValue(new Uint8Array(await read(frame.slice(HEAD, -TAIL))))]];
    const entries = features.length || frame.size === HEAD + TAIL ? features : await raw();
    const pair = ([key, value]) => [element("dt", { class: "key" }, key), element("dd", {}, value)];
    return element("article", {}, element("h3", {}, `Record ${count(index)}`), element("dl", {}, entries.map(pair)));
  }
}

/** Each key with its values. A record that is no Example has none. */
async function featuresIn(frame, watch) {
  const line = await call(CONVERT, frame, watch).then(
    (reply) => reply.text(),
    (error) => (error.code === "data_loss" ? "{}" : Promise.reject(error)),
  );
  if (!line) throw changedError(); // its checksums were right when the file was opened
  const { features = {}, feature_lists = {} } = JSON.parse(line);
  return [
    ...Object.entries(features).map(([key, feature]) => [key, featureValues(feature)]),
    ...Object.entries(feature_lists).map(([key, steps]) => [key, listed(steps, (step) => ["[", featureValues(step), "]"])]),
  ];
}

function featureValues(feature) {
  const [[kind, values] = []] = Object.entries(feature);
  return values?.length ? listed(values, (value) => valueOf(kind, value)) : muted(kind ? "empty" : "no kind");
}
