// The TFRecord viewer: a file's report, its pages and its downloads.

import { call, callForJson } from "./api.js";
import { $, button, count, range, showCode, showFacts, showNotes } from "./dom.js";
import { featureTable, mixedKeys } from "./features.js";
import { acceptChoices, save } from "./files.js";
import { RecordFile } from "./records.js";
import { start } from "./tasks.js";

const PAGE = 6;
const KINDS = { example: "Example", sequence_example: "SequenceExample", other: "Not Examples" };
const place = $("#problems");

let opened; // the file, the options that it was read with, its report and its records
let first; // of the page that was last asked for
let stopOpening, stopPaging;

export function openFiles(files) {
  const choose = (file) => {
    chips.forEach((chip, index) => (chip.ariaPressed = files[index] === file));
    open(file, false);
  };
  const chips = files.map((file) => button(file.name, () => choose(file)));
  $("#files").replaceChildren(...chips);
  $("#files").hidden = files.length < 2;
  choose(files[0]);
}

function open(file, salvage) {
  stopOpening?.();
  stopPaging?.();
  $("#report").hidden = true;
  const canSalvage = (error) => error.code === "data_loss" && error.message.includes("salvage would keep");
  stopOpening = start({
    title: `Reading ${file.name}`,
    work: (watch) => inspect(file, salvage, watch),
    show: showReport,
    place,
    remedies: (error) => (canSalvage(error) ? [button("Keep the records before the damage", () => open(file, true))] : []),
  });
}

async function inspect(file, salvage, watch) {
  const readWith = async (options) => {
    const query = new URLSearchParams({ ...options, int64: "string" });
    return { options, report: await callForJson(`v1/tfrecord/inspect?${query}`, file, watch) };
  };
  const whole = await readWith({ salvage });
  const { records, kind, compression } = whole.report;
  if (!records) throw Object.assign(new Error("The file is empty: it holds no records."), { isFinal: true });
  const sieved = kind === "other" && (await readWith({ salvage, skip_malformed: true }));
  const hasExamples = sieved && sieved.report.records && sieved.report.kind !== "other";
  return { ...(hasExamples ? sieved : whole), file, total: records, records: new RecordFile(file, compression) };
}

function showReport(inspected) {
  const { file, options, report, total } = (opened = inspected);
  $("#file-name").textContent = file.name;
  showFacts($("#file-facts"), {
    Records: count(total),
    ...(report.records < total && { Malformed: count(total - report.records) }),
    Kind: KINDS[report.kind],
    Compression: report.compression,
    Bytes: count(file.size),
    ...(options.salvage && { "Bytes dropped": count(report.dropped_bytes) }),
  });
  const mixed = mixedKeys(report).map((key) => `Parquet leaves out ${JSON.stringify(key)}, as a column has one kind. JSONL keeps it.`);
  showNotes($("#file-notes"), [...report.notes, ...mixed]);
  $("#features").replaceChildren(featureTable(report));
  showCode($("#spec"), { "Spec for parse_examples": specText(report.spec) });
  $("#spec").hidden = $("#downloads").hidden = report.kind === "other";
  enableDownloads();
  $("#records").replaceChildren();
  $("#range").value = $("#go-to").value = "";
  $("#go-to").max = total - 1;
  $("#report").hidden = false;
  showPage(0);
}

/** JSON with a line for each key. */
function specText(spec) {
  const line = ([key, value]) => `\n    ${JSON.stringify(key)}: ${JSON.stringify(value, null, 1).replace(/\s+/g, " ")}`;
  const section = ([name, specs]) => `  "${name}": {${Object.entries(specs).map(line).join(",")}\n  }`;
  return `{\n${Object.entries(spec).map(section).join(",\n")}\n}\n`;
}

function showPage(offset) {
  const { records, total } = opened;
  const length = Math.min(PAGE, total - offset);
  first = offset;
  $("#previous").disabled = offset === 0;
  $("#next").disabled = offset + length >= total;
  $("#records").classList.add("stale");
  stopPaging?.();
  stopPaging = start({
    title: `Finding record ${count(offset)}`,
    async work(watch) {
      const cards = [];
      for (const index of range(offset, length)) cards.push(await records.card(index, watch));
      return cards;
    },
    show(cards) {
      $("#records").replaceChildren(...cards);
      $("#records").classList.remove("stale");
      $("#range").value = `${count(offset)} to ${count(offset + length - 1)}, of ${count(total)}`;
    },
    place,
  });
}

const keyBoxes = () => [...$("#features").querySelectorAll("input")];
const downloadButtons = $("#downloads").querySelectorAll("button");

function keysFor(format) {
  const unfit = format === "parquet" ? mixedKeys(opened.report) : [];
  return keyBoxes().filter((box) => box.checked && !unfit.includes(box.value)).map((box) => box.value);
}

function enableDownloads() {
  for (const each of downloadButtons) each.disabled = !keysFor(each.dataset.format).length;
}

function download({ format, suffix, flatten }) {
  const { file, options } = opened;
  const query = new URLSearchParams({ ...options, format, flatten: flatten !== undefined });
  const keys = keysFor(format);
  if (keys.length < keyBoxes().length) for (const key of new Set(keys)) query.append("feature", key);
  const name = `${file.name.replace(/(\.tfrecords?)?(\.gz)?$/, "")}.${suffix}`;
  const work = (watch) => call(`v1/tfrecord/convert?${query}`, file, watch);
  start({ title: `Preparing ${name}`, work, show: (blob) => save(blob, name), place });
}

acceptChoices($("#file"), openFiles);
$("#choose").onclick = () => $("#file").click();
$("#sample").onclick = () => {
  const work = (watch) => call("static/sample.tfrecord", null, watch);
  start({ title: "Fetching the sample", work, show: (blob) => openFiles([new File([blob], "sample.tfrecord")]), place });
};
$("#previous").onclick = () => showPage(Math.max(first - PAGE, 0));
$("#next").onclick = () => showPage(first + PAGE);
$("#paging").onsubmit = (event) => {
  event.preventDefault();
  showPage($("#go-to").valueAsNumber);
};
$("#features").onchange = enableDownloads;
for (const each of downloadButtons) each.onclick = () => download(each.dataset);
