// Draws the `Page` of trace.py.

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
}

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

drawSummary();
drawFindings();
choose("#latency", page.latencies, drawLatency);
find("#timeline .legend").append(
  ...page.hottest.map((operator) => swatch(operator, colour(operator))),
);
choose("#timeline", page.runs, drawRun);
choose("#tables", page.tables, drawTable);
