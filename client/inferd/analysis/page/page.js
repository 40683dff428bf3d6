// Draws the `Page` of content.py. Whatever comes from a trace enters as a text node, never as markup.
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

// Summary and findings

function drawSummary() {
  find("#subtitle").append(page.subtitle);
  find("#notices").append(...page.notices.map((text) => html("p", { class: "notice" }, text)));
  for (const { label, value, note } of page.figures) {
    const lines = [
      html("p", { class: "quiet" }, label),
      html("strong", {}, value),
      html("p", { class: "quiet" }, note),
    ];
    find("#figures").append(html("div", { class: "card" }, lines));
  }
  find("#facts dl").append(...definitions(page.facts));
  find("#theme").addEventListener("click", () => {
    const { dataset } = document.documentElement;
    const dark = dataset.theme
      ? dataset.theme === "dark"
      : matchMedia("(prefers-color-scheme: dark)").matches;
    dataset.theme = dark ? "light" : "dark";
  });
}

const prose = (text) =>
  text.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));

function drawFinding({ title, stake, message, advice, nodes, node_count }) {
  const listed =
    node_count > nodes.length ? [...nodes, `and ${whole(node_count - nodes.length)} more`] : nodes;
  return html(
    "article",
    { class: "card finding" },
    html("div", { class: "bar" }, html("h3", {}, title), html("span", { class: "stake" }, stake)),
    html("p", {}, prose(message)),
    advice && html("p", {}, html("strong", {}, "What to try: "), prose(advice)),
    node_count &&
      html(
        "details",
        {},
        html("summary", {}, `${whole(node_count)} node${node_count === 1 ? "" : "s"}`),
        html(
          "ul",
          {},
          listed.map((name) => html("li", {}, name)),
        ),
      ),
  );
}

function drawFindings() {
  const none = html(
    "p",
    { class: "card quiet" },
    "None of the known causes of slowness shows in this trace.",
  );
  find("#findings").append(...(page.findings.length ? page.findings.map(drawFinding) : [none]));
}

// Latency

const PLOT = { left: 52, right: 524, top: 20, bottom: 122 };
const along = (low, high, from, to) => (value) =>
  from + ((value - low) / (high - low || 1)) * (to - from);

function chart(title, xTicks, yTicks, marks) {
  return html(
    "div",
    { class: "card" },
    html("h3", {}, title),
    svg(
      "svg",
      { viewBox: "0 0 534 140", role: "img", "aria-label": title },
      yTicks.flatMap(([y, label]) => [
        svg("line", { class: "grid", x1: PLOT.left, x2: PLOT.right, y1: y, y2: y }),
        svg("text", { x: PLOT.left - 8, y: y + 4, "text-anchor": "end" }, label),
      ]),
      xTicks.map(([x, label]) =>
        svg("text", { x, y: PLOT.bottom + 16, "text-anchor": "middle" }, label),
      ),
      marks,
    ),
  );
}

function histogram({ bins, percentiles }) {
  const [low, high] = [bins[0].low_us, bins.at(-1).high_us];
  const most = Math.max(...bins.map((bin) => bin.plain + bin.profiled));
  const logarithmic = along(Math.log(low), Math.log(high), PLOT.left, PLOT.right);
  const x = (us) => logarithmic(Math.log(Math.max(us, low)));
  const y = along(0, most, PLOT.bottom, PLOT.top);
  const bars = bins.flatMap((bin) => {
    const details = tip(`${time(bin.low_us)} to ${time(bin.high_us)}`, [
      ["requests", whole(bin.plain + bin.profiled)],
    ]);
    const bar = (kind, base, count) => {
      const height = Math.max(y(0) - y(count), 2); // One slow request among thousands must show.
      const width = x(bin.high_us) - x(bin.low_us) - 1;
      return (
        count &&
        svg("rect", {
          class: `mark ${kind}`,
          x: x(bin.low_us),
          y: y(base) - height,
          width,
          height,
          rx: 1,
          ...details,
        })
      );
    };
    return [bar("c0", 0, bin.plain), bar("c4", bin.plain, bin.profiled)];
  });
  let taken = -Infinity;
  const lines = Object.entries(percentiles).flatMap(([name, us]) => {
    if (x(us) < taken) return [];
    taken = x(us) + 28;
    return [
      svg("line", { class: "percentile", x1: x(us), x2: x(us), y1: PLOT.top - 4, y2: PLOT.bottom }),
      svg(
        "text",
        { class: "percentile", x: x(us), y: PLOT.top - 8, "text-anchor": "middle" },
        name,
      ),
    ];
  });
  const xTicks = [0.04, 0.27, 0.5, 0.73, 0.96]
    .map((part) => low * (high / low) ** part)
    .map((us) => [x(us), time(us)]);
  const yTicks = [...new Set([0, Math.round(most / 2), most])].map((count) => [
    y(count),
    whole(count),
  ]);
  return chart("Requests by latency, on a logarithmic scale", xTicks, yTicks, [...bars, ...lines]);
}

function scatter({ points, requests }) {
  const [first, last] = [points[0].start_us, points.at(-1).start_us];
  const slowest = Math.max(...points.map((point) => point.us));
  const x = along(first, last, PLOT.left + 6, PLOT.right - 6);
  const y = along(0, slowest, PLOT.bottom, PLOT.top - 8);
  const dots = points.map((point) =>
    svg("circle", {
      class: `mark ${point.profiled ? "c4" : "c0"}`,
      cx: x(point.start_us),
      cy: y(point.us),
      r: points.length > 200 ? 1.8 : 3,
      ...tip(`Request ${point.id}`, [
        ["latency", time(point.us)],
        ["queued", time(point.queue_us)],
        ["inputs", point.inputs],
        ["caller", point.caller],
      ]),
    }),
  );
  const thinned = points.length < requests ? ": the fastest and slowest of each moment" : "";
  return chart(
    `Latency over the capture${thinned}`,
    ticks(first, last, 6).map(([us, label]) => [x(us), label]),
    ticks(0, slowest, 4).map(([us, label]) => [y(us), label]),
    dots,
  );
}

function drawLatency(latency) {
  const has = (kind) => latency.bins.some((bin) => bin[kind]);
  const legend = [
    has("plain") && swatch("not profiled", "c0"),
    has("profiled") && swatch("profiled, which adds time", "c4"),
  ];
  find("#latency .legend").replaceChildren(...legend.filter(Boolean));
  find("#latency .charts").replaceChildren(histogram(latency), scatter(latency));
}

// Timeline

const LEVEL_HEIGHT = 23;

function drawRun(run, from = 0, length = run.us || 1) {
  const place = (us) => ((us - from) / length) * 100;
  const spans = run.spans.filter(
    (span) => span.start_us + span.us >= from && span.start_us < from + length,
  );
  const blocks = spans.map((span) => {
    const left = Math.max(place(span.start_us), 0);
    const width = Math.min(place(span.start_us + span.us), 100) - left;
    const details = [
      ["operator", span.op_type],
      ["time", `${time(span.us)}, ${percent(span.us / (run.us || 1))} of the run`],
      ["inputs", span.inputs],
      ["outputs", span.outputs],
      ["provider", span.provider],
    ];
    return html(
      "div",
      {
        class: `span ${span.op_type ? colour(span.op_type) : "module"}`,
        style: { left: `${left}%`, width: `${width}%`, top: `${span.level * LEVEL_HEIGHT}px` },
        onclick: () => drawRun(run, span.start_us, span.us || 1),
        ...tip(span.name, details),
      },
      width > 3 && (span.op_type || span.label),
    );
  });
  const levels = Math.max(...run.spans.map((span) => span.level)) + 1;
  find("#tip").hidden = true;
  find(".flame").style.height = `${levels * LEVEL_HEIGHT}px`;
  find(".flame").replaceChildren(...blocks);
  find(".axis").replaceChildren(
    ...ticks(from, from + length, 10)
      .filter(([us]) => place(us) < 96)
      .map(([us, label]) => html("span", { style: { left: `${place(us)}%` } }, label)),
  );
  find("#timeline .caption").textContent =
    `${run.caption} Click a block to zoom in, and the top one to zoom out.`;
}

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
  by = table.columns.findIndex((column) => ["share", "rate"].includes(column.kind)),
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

drawSummary();
drawFindings();
choose("#latency", page.latencies, drawLatency);
find("#timeline .legend").append(
  ...page.hottest.map((operator) => swatch(operator, colour(operator))),
);
choose("#timeline", page.runs, drawRun);
choose("#tables", page.tables, drawTable);
