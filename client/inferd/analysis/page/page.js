// What the pages share. A page's content enters it as text nodes, never as markup.
"use strict";

const page = JSON.parse(document.getElementById("content").textContent);
const find = (selector) => document.querySelector(selector);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    // The page's security policy refuses the style attribute, but not the style object.
    if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Numbers

const threeFigures = (number) => number.toFixed(number < 9.995 ? 2 : number < 99.95 ? 1 : 0);
const whole = (number) => Math.round(number).toLocaleString("en-US");
const percent = (share) => `${(share * 100).toFixed(1)}%`;

function scaled(number, units) {
  const power = Math.min(
    Math.floor(Math.log10(Math.max(number * 1.0005, 1)) / 3),
    units.length - 1,
  );
  return `${power ? threeFigures(number / 1000 ** power) : whole(number)} ${units[power]}`.trim();
}

const time = (us) => scaled(us, ["µs", "ms", "s"]);
const FORMATS = {
  count: whole,
  time,
  rate: threeFigures,
  amount: (number) => scaled(number, ["", "k", "M", "G", "T"]),
  bytes: (number) => scaled(number, ["B", "kB", "MB", "GB", "TB"]),
};

/** About `count` round times from `low` to `high`, each with its label. */
function ticks(low, high, count) {
  const rough = Math.max((high - low) / count, 1);
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = decade * [1, 2, 5, 10].find((factor) => decade * factor >= rough);
  const found = [];
  for (let at = Math.ceil(low / step) * step; at <= high; at += step) found.push(at);
  const [scale, unit] = high >= 1e6 ? [1e6, "s"] : high >= 1e3 ? [1e3, "ms"] : [1, "µs"];
  return found.map((at) => [at, at ? `${at / scale} ${unit}` : "0"]);
}

// Parts that several sections use

function colour(operator) {
  const rank = page.hottest.indexOf(operator);
  return rank < 0 ? "other" : `c${rank}`;
}

const swatch = (label, kind) => html("span", { class: `swatch ${kind}` }, label);
const definitions = (pairs) =>
  pairs
    .filter(([, value]) => value)
    .flatMap(([term, value]) => [html("dt", {}, term), html("dd", {}, value)]);

/** The listeners that show details beside the pointer. */
function tip(title, pairs) {
  const box = find("#tip");
  return {
    onpointermove(event) {
      box.replaceChildren(html("h3", {}, title), html("dl", {}, definitions(pairs)));
      box.hidden = false;
      box.style.left = 0;
      const { width, height } = box.getBoundingClientRect();
      const below = event.clientY + 18;
      box.style.left = `${Math.max(Math.min(event.clientX + 12, innerWidth - width - 24), 0)}px`;
      box.style.top = `${below + height < innerHeight ? below : event.clientY - height - 12}px`;
    },
    onpointerleave: () => (box.hidden = true),
  };
}

/** A button for each item in a section's bar. A section with no items is hidden. */
function choose(section, items, show) {
  const buttons = items.map((item) =>
    html("button", { type: "button", onclick: () => pick(item) }, item.label),
  );
  function pick(item) {
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", items[index] === item));
    show(item);
  }
  find(`${section} .choices`).append(...buttons);
  find(`${section} .choices`).hidden = items.length < 2;
  find(section).hidden = !items.length;
  if (items.length) pick(items[0]);
}

const prose = (text) =>
  text.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));

const along = (low, high, from, to) => (value) =>
  from + ((value - low) / (high - low || 1)) * (to - from);

find("#theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const dark = dataset.theme
    ? dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
});

// Tables

const isText = (column) => !(column.kind in FORMATS) && column.kind !== "share";

function cell({ kind }, value, largestShare, operator) {
  if (value === null) return html("td", { class: "quiet" }, "–");
  if (kind === "name")
    return html(
      "td",
      { class: kind },
      value.split(/(?<=\/)/).flatMap((level) => [level, html("wbr", {})]),
    );
  if (kind === "operator") return html("td", { class: kind }, swatch(value, colour(value)));
  if (kind !== "share")
    return html("td", { class: kind }, kind in FORMATS ? FORMATS[kind](value) : value);
  const meter = html("i", {
    class: operator && colour(operator),
    style: { width: `${(value / largestShare) * 100}%` },
  });
  return html(
    "td",
    { class: kind },
    html("div", { class: "meter" }, html("span", {}, percent(value)), meter),
  );
}

function drawTable(
  table,
  by = ["share", "rate", "time"]
    .map((kind) => table.columns.findIndex((column) => column.kind === kind))
    .find((index) => index >= 0),
  descending = true,
) {
  const { columns } = table;
  const filter = find("#tables input");
  filter.oninput = () => drawTable(table, by, descending);
  const words = filter.value.toLowerCase().split(/\s+/);
  const text = (row) =>
    row
      .filter((_, index) => isText(columns[index]))
      .join(" ")
      .toLowerCase();
  const order = isText(columns[by])
    ? new Intl.Collator("en", { numeric: true }).compare
    : (a, b) => (a ?? -1) - (b ?? -1);
  const rows = table.rows
    .filter((row) => words.every((word) => text(row).includes(word)))
    .sort((a, b) => order(a[by], b[by]) * (descending ? -1 : 1));

  const [share, operator] = ["share", "operator"].map((kind) =>
    columns.findIndex((column) => column.kind === kind),
  );
  const largest = Math.max(...table.rows.map((row) => row[share])) || 1;
  const headings = columns.map((column, index) => {
    function onclick() {
      drawTable(table, index, index === by ? !descending : !isText(column));
      find("th[aria-sort] button").focus();
    }
    const sort = index === by && (descending ? "descending" : "ascending");
    return html(
      "th",
      { class: column.kind, "aria-sort": sort },
      html("button", { type: "button", onclick }, column.label),
    );
  });
  const body = rows.map((row) =>
    html(
      "tr",
      {},
      columns.map((column, index) => cell(column, row[index], largest, row[operator])),
    ),
  );
  find("table").replaceChildren(
    html("thead", {}, html("tr", {}, headings)),
    html("tbody", {}, body),
  );
  find("#tables .caption").textContent =
    `${whole(rows.length)} of ${whole(table.rows.length)} rows. ${table.caption}`;
}
