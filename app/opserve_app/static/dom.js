// Builds the page's elements. Strings always become text nodes, never markup.

export const $ = (selector) => document.querySelector(selector);

const SVG_TAGS = new Set(["svg", "rect", "text", "title"]);

export function element(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node[name] = value;
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) node.append(child);
  return node;
}

export const button = (text, onclick, attributes) => element("button", { type: "button", onclick, ...attributes }, text);
export const muted = (text) => element("span", { class: "muted" }, text);
export const count = (number) => BigInt(number).toLocaleString("en");
export const short = (number) => (Math.abs(number) < 1000 ? Number(number.toPrecision(4)) : Math.round(number));
export const range = (first, length) => Array.from({ length: Math.max(length, 0) }, (_, index) => first + index);

/** Each row is a list of `td` elements. */
export function table(headings, rows) {
  const head = element("tr", {}, headings.map((name) => element("th", {}, name)));
  return element("table", {}, element("thead", {}, head), element("tbody", {}, rows.map((row) => element("tr", {}, row))));
}

export function showFacts(list, facts) {
  const entry = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  list.replaceChildren(...Object.entries(facts).map(entry));
}

export function showNotes(list, notes) {
  list.replaceChildren(...notes.map((note) => element("li", {}, note)));
}

/** One of several snippets, with a copy button. The choice outlasts a redraw. */
export function showCode(section, snippets) {
  const text = element("pre", { tabindex: 0 });
  const choose = (name) => {
    section.dataset.chosen = name;
    text.textContent = snippets[name];
    for (const tab of tabs) tab.setAttribute("aria-pressed", tab.textContent === name);
  };
  const tabs = Object.keys(snippets).map((name) => button(name, () => choose(name)));
  const copy = element("button", { "aria-live": "polite" }, "Copy");
  copy.onclick = async () => {
    // The clipboard API exists only on localhost and over HTTPS.
    getSelection().selectAllChildren(text);
    if (navigator.clipboard) await navigator.clipboard.writeText(text.textContent);
    else document.execCommand("copy");
    getSelection().removeAllRanges();
    copy.textContent = "Copied";
    setTimeout(() => (copy.textContent = "Copy"), 1500);
  };
  section.replaceChildren(element("div", { class: "bar" }, element("span", {}, tabs), copy), text);
  choose(section.dataset.chosen in snippets ? section.dataset.chosen : tabs[0].textContent);
}
