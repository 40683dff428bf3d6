// Draws the charts of history.py. Times of day are seconds since 1970, shown in the reader's zone.

const PLOT = { left: 64, right: 1180, top: 26, bottom: 230, calls: 292 };
const state = { chart: null, view: null, chosen: null, table: null };

const clock = (seconds, options = {}) =>
  new Date(seconds * 1000).toLocaleString("en-GB", {
    hour: "2-digit",
    minute: "2-digit",
    second: "2-digit",
    ...options,
  });
const span = ({ start, end }) =>
  `${clock(start, { weekday: "short" })} to ${clock(end, end - start > 43200 ? { weekday: "short" } : {})}`;
const within = (period) => (point) => point.end > period.start + 1e-3 && point.start < period.end - 1e-3;
const everything = ({ points }) => ({ start: points[0].start, end: points.at(-1).end });

// The chart

function clockTicks({ start, end }) {
  const steps = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 10800, 21600, 86400];
  const step = steps.find((each) => (end - start) / each <= 9) ?? 7 * 86400;
  const zone = new Date(start * 1000).getTimezoneOffset() * 60;
  const shown = { second: step < 60 ? "2-digit" : undefined, weekday: step > 3600 ? "short" : undefined };
  const found = [];
  for (let at = Math.ceil((start - zone) / step) * step + zone; at <= end; at += step)
    found.push([at, clock(at, shown)]);
  return found;
}

/** Times of 1, 2 and 5 in each decade, or fewer of them over a wide range. */
function logarithmicTicks(low, high) {
  const factors = high / low > 1000 ? [1] : high / low > 50 ? [1, 3] : [1, 2, 5];
  const found = [];
  for (let decade = 1; decade <= high; decade *= 10) found.push(...factors.map((f) => f * decade));
  return found.filter((us) => us >= low && us <= high);
}

/** Each point is a level piece, joined to the last if no time lies between them. */
function stairs(points, x, y) {
  const pieces = points.map((point, index) => {
    const joins = index && point.start - points[index - 1].end < 1e-3;
    const right = Math.max(x(point.end), x(point.start) + 1.5);
    return `${joins ? "L" : "M"}${x(point.start)},${y(point)}H${right}`;
  });
  return pieces.join("");
}

function drawChart() {
  const { chart, view, chosen } = state;
  const points = chart.points.filter(within(view));
  const timed = points.filter((point) => point.p99_us);
  const place = along(view.start, view.end, PLOT.left, PLOT.right);
  const x = (at) => Math.min(Math.max(place(at), PLOT.left), PLOT.right);
  const low = timed.length ? Math.min(...timed.map((point) => point.p50_us)) / 1.6 : 1;
  const high = timed.length ? Math.max(...timed.map((point) => point.p99_us)) * 1.4 : 10;
  const height = along(Math.log(low), Math.log(high), PLOT.bottom, PLOT.top);
  const y = (us) => height(Math.log(us));
  const rate = (point) => point.calls / (point.end - point.start);
  const busiest = Math.max(...points.map(rate), 1e-9);
  const band = ({ start, end }, attributes, top = PLOT.top) =>
    svg("rect", {
      x: x(start),
      width: Math.max(x(end) - x(start), attributes.class === "incident" ? 4 : 1),
      y: top,
      height: PLOT.calls - top,
      ...attributes,
    });
  const label = (at, level, text, anchor = "end") => svg("text", { x: at, y: level, "text-anchor": anchor }, text);
  let taken = -Infinity;
  const events = chart.events
    .filter(([at]) => at >= view.start && at <= view.end)
    .flatMap(([at, text]) => {
      const details = tip(clock(at), [["event", text]]);
      const fits = x(at) >= taken;
      if (fits) taken = x(at) + 56;
      return [
        svg("line", { class: "percentile event", x1: x(at), x2: x(at), y1: PLOT.top - 8, y2: PLOT.calls }),
        svg("circle", { class: "mark other", cx: x(at), cy: PLOT.top - 8, r: 3.5, ...details }),
        fits && svg("text", { class: "percentile", x: x(at) + 7, y: PLOT.top - 5, ...details }, text.split(":")[0]),
      ];
    });
  const details = (point) =>
    tip(span(point), [
      ["median", point.p50_us && time(point.p50_us)],
      ["p99", point.p99_us && time(point.p99_us)],
      ["calls", whole(point.calls)],
      ["failed", point.errors && whole(point.errors)],
    ]);
  const drawn = svg(
    "svg",
    { viewBox: "0 0 1200 316", role: "img", "aria-label": "Latency over time" },
    chart.incidents.filter(within(view)).map((incident) => band(incident, { class: "incident" })),
    logarithmicTicks(low, high).flatMap((us) => [
      svg("line", { class: "grid", x1: PLOT.left, x2: PLOT.right, y1: y(us), y2: y(us) }),
      label(PLOT.left - 8, y(us) + 4, time(us).replace(/\.0+ /, " ")),
    ]),
    clockTicks(view).map(([at, text]) => label(x(at), PLOT.calls + 17, text, "middle")),
    label(PLOT.left - 8, PLOT.bottom + 26, `${busiest < 10 ? threeFigures(busiest) : whole(busiest)}/s`),
    points.map((point) => band(point, { class: "calls" }, PLOT.calls - (rate(point) / busiest) * 44)),
    svg("path", { class: "series c0", d: stairs(timed, x, (point) => y(point.p50_us)) }),
    svg("path", { class: "series c3", d: stairs(timed, x, (point) => y(point.p99_us)) }),
    band(chosen ?? view, { id: "chosen", visibility: !chosen && "hidden" }),
    points.map((point) => band(point, { class: "hover", ...details(point) })),
    events,
  );
  drawn.addEventListener("pointerdown", (down) => drag(drawn, down, x));
  find("#chart").replaceChildren(drawn);
}

/** A drag chooses a period. A click chooses the slow period under it, or none. */
function drag(drawn, down, x) {
  const { view, chart } = state;
  const box = drawn.getBoundingClientRect();
  const across = (event) => ((event.clientX - box.left) / box.width) * 1200;
  const at = (event) => along(PLOT.left, PLOT.right, view.start, view.end)(across(event));
  const between = (event) => ({ start: Math.min(at(down), at(event)), end: Math.max(at(down), at(event)) });
  function move(event) {
    const { start, end } = between(event);
    fill(find("#chosen"), { x: x(start), width: x(end) - x(start), visibility: "visible" }, []);
  }
  function finish(up) {
    removeEventListener("pointermove", move);
    const isHit = ({ start, end }) => across(up) >= x(start) - 3 && across(up) <= x(end) + 6;
    const dragged = chart.points.filter(within(view)).filter(within(between(up)));
    const isClick = Math.abs(up.clientX - down.clientX) < 4 || !dragged.length;
    show({ chosen: isClick ? chart.incidents.find(isHit) : everything({ points: dragged }) });
  }
  addEventListener("pointermove", move);
  addEventListener("pointerup", finish, { once: true });
}

function around({ start, end }) {
  const all = everything(state.chart);
  return { start: Math.max(2 * start - end, all.start), end: Math.min(2 * end - start, all.end) };
}

// Slow periods

function drawIncident(incident) {
  const onclick = () => show({ chosen: incident, view: around(incident) });
  return html(
    "article",
    { class: "card finding", "aria-current": incident === state.chosen && "true" },
    html(
      "div",
      { class: "bar" },
      html("h3", {}, span(incident)),
      html("span", { class: "stake" }, incident.summary),
      html("button", { type: "button", onclick }, "Show"),
    ),
    incident.causes.flatMap(({ message, advice }) => [
      html("p", {}, prose(message)),
      html("p", { class: "quiet" }, html("strong", {}, "What to try: "), prose(advice)),
    ]),
  );
}

// Tables

function sum(points, field) {
  const sums = new Map();
  for (const point of points)
    for (const [name, figures] of Object.entries(point[field])) {
      const before = sums.get(name) ?? [];
      sums.set(name, [figures].flat().map((figure, index) => figure + (before[index] ?? 0)));
    }
  return sums;
}

const columns = (...pairs) => pairs.map(([label, kind]) => ({ label, kind }));
const added = (numbers) => numbers.reduce((a, b) => a + b, 0);

function callsTable(heading, field, points, usual) {
  const [now, then] = [sum(points, field), sum(usual, field)];
  const all = added([...now.values()].map(([, us]) => us)) || 1;
  const rows = [...now].map(([name, [calls, ...times]]) => {
    const [usualCalls, usualUs] = then.get(name) ?? [];
    const means = times.map((us) => (calls ? us / calls : null));
    return [name || "(unknown)", times[0] / all, calls, ...means, usualCalls ? usualUs / usualCalls : null];
  });
  const times = ["Latency", "Queue", "Run", "Usual latency"].map((label) => [label, "time"]);
  return {
    caption: "Times are means. The usual is that of the calm time outside the chosen period.",
    columns: columns([heading, "name"], ["Share", "share"], ["Calls", "count"], ...times),
    rows,
  };
}

function operatorsTable(points, usual) {
  const [now, then] = [sum(points, "operators_us"), sum(usual, "operators_us")];
  const [runs, usualRuns] = [points, usual].map((each) => added(each.map((point) => point.sampled)));
  const all = added([...now.values()].flat()) || 1;
  return {
    caption: `From ${whole(runs)} sampled runs, and ${whole(usualRuns)} in the calm time outside the chosen period.`,
    columns: columns(["Operator", "text"], ["Share", "share"], ["In a run", "time"], ["Usual", "time"]),
    rows: [...now].map(([name, [us]]) => [name, us / all, us / runs, then.has(name) ? then.get(name)[0] / usualRuns : null]),
  };
}

const TABLES = [
  { label: "Callers", make: (...both) => callsTable("Caller", "callers", ...both) },
  { label: "Shapes", make: (...both) => callsTable("Inputs", "shapes", ...both) },
  { label: "Operators", make: operatorsTable },
];

function show(changes) {
  const { chart, chosen, table } = Object.assign(state, changes);
  const period = chosen ?? everything(chart);
  const apart = [...chart.incidents, ...(chosen ? [chosen] : [])];
  const usual = chart.points.filter((point) => !apart.some((each) => within(each)(point)));
  const none = html("p", { class: "card quiet" }, "It was never much slower than its own usual.");
  find("#tip").hidden = true;
  drawChart();
  find("#zoom").hidden = !chosen;
  find("#incidents").replaceChildren(...(chart.incidents.length ? chart.incidents.map(drawIncident) : [none]));
  find("#period").textContent = span(period);
  if (table) drawTable(table.make(chart.points.filter(within(period)), usual));
}

find("#subtitle").append(
  page.charts.length ? `Times of day are in the zone ${Intl.DateTimeFormat().resolvedOptions().timeZone}.` : "There were no calls in that time.",
  page.left_out ? ` ${whole(page.left_out)} quieter models are left out.` : "",
);
find("#latency .legend").append(swatch("median", "c0"), swatch("p99", "c3"), swatch("calls a second", "other"), swatch("slow period", "c1"));
find("#zoom").addEventListener("click", () => show({ view: around(state.chosen) }));
find("#all").addEventListener("click", () => show({ view: everything(state.chart), chosen: null }));
find("#findings").hidden = !page.charts.length;
choose("#latency", page.charts, (chart) => show({ chart, view: everything(chart), chosen: chart.incidents.at(-1) }));
choose("#tables", page.charts.length ? TABLES : [], (table) => show({ table }));
