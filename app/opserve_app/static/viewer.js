// The TFRecord viewer: uploads, paging and downloads.

import { post, postForJson } from "./api.js";
import { $, count, element, showCode, showFacts, showNotes } from "./dom.js";
import { exampleCard, featureTable, rawCard } from "./features.js";

const PAGE = 6;
const KINDS = { example: "Example", sequence_example: "SequenceExample", other: "Not Examples" };

let opened = null; // the file, whether it is salvaged, its report, and the page's first record
let latest = 0;

function showProgress(share) {
  $("#status").hidden = false;
  if (share < 1) $("#status progress").value = share;
  else $("#status progress").removeAttribute("value");
  $("#status span").textContent = share < 1 ? `Uploading, ${Math.floor(100 * share)}%` : "Reading";
}

/** Shows the progress or failure of `work`, and passes on its result unless newer work has begun. */
async function attempt(work, then) {
  const turn = ++latest;
  $("#problem").hidden = true;
  showProgress(0);
  const outcome = await work().catch((error) => error);
  if (turn !== latest) return;
  $("#status").hidden = true;
  if (!(outcome instanceof Error)) return then(outcome);
  $("#problem p").textContent = outcome.message;
  $("#salvage").hidden = outcome.code !== "data_loss" || opened.salvage;
  $("#problem").hidden = false;
  $("#problem").scrollIntoView({ block: "nearest" });
}

function open(file, salvage = false) {
  opened = { file, salvage };
  $("#report").hidden = true;
  attempt(() => postForJson(`v1/tfrecord/inspect?int64=string&salvage=${salvage}`, file, showProgress), showReport);
}

function showReport(report) {
  opened.report = report;
  $("#file-name").textContent = opened.file.name;
  showFacts($("#file-facts"), {
    Records: count(report.records),
    Kind: KINDS[report.kind],
    Compression: report.compression,
    Bytes: count(opened.file.size),
    ...(opened.salvage && { "Bytes dropped": count(report.dropped_bytes) }),
  });
  showNotes($("#file-notes"), report.notes);
  $("#features").replaceChildren(featureTable(report));
  $("#records").replaceChildren();
  showCode($("#spec"), { "Spec for parse_examples": specText(report.spec) });
  $("#spec").hidden = $("#downloads").hidden = report.kind === "other";
  $("#report").hidden = false;
  showPage(0);
}

/** JSON with a line for each key. */
function specText(spec) {
  const line = ([key, value]) => `\n    ${JSON.stringify(key)}: ${JSON.stringify(value, null, 1).replace(/\s+/g, " ")}`;
  const section = ([name, specs]) => `  "${name}": {${Object.entries(specs).map(line).join(",")}\n  }`;
  return `{\n${Object.entries(spec).map(section).join(",\n")}\n}\n`;
}

/** The server keeps nothing, so this sends only as much of the file as the page should need. */
async function fetchPage({ file, report }, offset, limit) {
  const format = report.kind === "other" ? "records" : "jsonl";
  const path = `v1/tfrecord/convert?${new URLSearchParams({ format, offset, limit, salvage: true, int64: "string" })}`;
  for (let size = 2 ** 20 + (1.5 * file.size * (offset + limit)) / (report.records || 1); ; size *= 4) {
    const lines = (await (await post(path, file.slice(0, size), showProgress)).text()).split("\n").slice(0, -1);
    if (lines.length === limit || size >= file.size) return lines;
  }
}

function showPage(offset) {
  const { records, kind } = opened.report;
  const limit = Math.min(PAGE, records - offset);
  attempt(() => fetchPage(opened, offset, limit), (lines) => {
    opened.offset = offset;
    $("#records").replaceChildren(...lines.map((line, i) => (kind === "other" ? rawCard : exampleCard)(line, offset + i)));
    $("#range").value = records ? `${count(offset)} to ${count(offset + limit - 1)}, of ${count(records)}` : "None";
    $("#previous").disabled = offset === 0;
    $("#next").disabled = offset + limit >= records;
  });
}

function download(format) {
  const { file, salvage } = opened;
  attempt(() => post(`v1/tfrecord/convert?format=${format}&salvage=${salvage}`, file, showProgress), (blob) => {
    const href = URL.createObjectURL(blob);
    element("a", { href, download: `${file.name.replace(/(\.tfrecords?)?(\.gz)?$/, "")}.${format}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  });
}

$("#choose").onclick = () => $("#file").click();
$("#file").onchange = ({ target }) => {
  if (target.files.length) open(target.files[0]);
  target.value = ""; // so that the same file can be chosen again
};
$("#sample").onclick = async () => open(new File([await (await fetch("static/sample.tfrecord")).blob()], "sample.tfrecord"));
$("#salvage").onclick = () => open(opened.file, true);
$("#previous").onclick = () => showPage(opened.offset - PAGE);
$("#next").onclick = () => showPage(opened.offset + PAGE);
for (const button of $("#downloads").children) button.onclick = () => download(button.dataset.format);

for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    $("#drop").classList.toggle("over", type === "dragover");
    if (type !== "drop") return;
    location.hash = "tfrecord";
    open(event.dataTransfer.files[0]);
  });
}
