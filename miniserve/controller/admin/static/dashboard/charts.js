// Line charts over time, in SVG. Positions are percentages, so a chart needs no measuring.
//
// A chart is `{title, format, minTop, isStepped, isSparse, series}`. Its vertical axis reaches at
// least `minTop`. A series is `{label, colour, isFilled, valueAt}`, and is drawn over earlier ones.
// The data is `{now, seconds, points, events}`.

import { redraw } from "./api.js";
import { html, svg } from "./dom.js";
import { formatTime } from "./format.js";

const GRID_ROWS = 4;
const TIME_STEPS_S = [15, 60, 300, 900, 3600, 21_600, 86_400, 604_800, 2_592_000];
const MAX_TIME_LABELS = 5;
// A label that is nearer to an edge would overlap the value labels or be cut off.
const LABEL_MARGIN_PERCENT = 7;
// Points come each second. A longer gap, as when the controller restarts, breaks the line.
const MAX_GAP_S = 2.5;

/** How far across the plots the pointer is, in percent, or null. All charts follow it. */
let pointerX = null;

/** `scalePoints` sets the vertical axis, so that charts that are compared can share one. */
export function lineChart(chart, data, scalePoints = data.points) {
  const axes = createAxes(chart, data, scalePoints);
  const point = pointInFocus(data.points, axes);
  const lines = svg(
    "svg",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
    chart.series.map((series) => seriesPaths(chart, series, data.points, axes)),
  );
  const plot = svg(
    "svg",
    { role: "img", "aria-label": `${chart.title} over time` },
    svg("g", valueGrid(chart, axes)),
    svg("g", timeLabels(data, axes)),
    lines,
    svg(
      "g",
      data.events.map((event) => eventMarker(event, axes)),
    ),
    pointerX !== null && point && verticalLine(axes.x(point.time), { class: "cursor" }),
  );
  return html(
    "figure.card",
    { "data-key": chart.title },
    caption(chart, point),
    html("div.plot", { onpointermove: followPointer, onpointerleave: forgetPointer }, plot),
  );
}

function createAxes(chart, { now, seconds }, points) {
  const values = chart.series.flatMap((series) => points.map(series.valueAt));
  const highest = Math.max(chart.minTop, ...values);
  const step = gridStep(highest);
  const rows = Math.ceil(highest / step);
  return {
    step,
    rows,
    x: (time) => 100 - (100 * (now - time)) / seconds,
    y: (value) => 100 - (100 * value) / (rows * step),
  };
}

/** The smallest step of 1, 2 or 5 times a power of ten of which GRID_ROWS reach `highest`. */
function gridStep(highest) {
  const power = 10 ** Math.floor(Math.log10(highest / GRID_ROWS));
  const steps = [1, 2, 5, 10].map((factor) => factor * power);
  return steps.find((step) => step * GRID_ROWS >= highest);
}

function valueGrid(chart, axes) {
  return Array.from({ length: axes.rows + 1 }, (_, row) => {
    const y = `${axes.y(row * axes.step)}%`;
    return [
      svg("line", { class: "grid", x1: 0, x2: "100%", y1: y, y2: y }),
      svg("text", { x: -6, y, dy: 4, "text-anchor": "end" }, chart.format(row * axes.step)),
    ];
  });
}

function timeLabels({ now, seconds }, axes) {
  const step = TIME_STEPS_S.find((one) => one * MAX_TIME_LABELS >= seconds) ?? TIME_STEPS_S.at(-1);
  const labels = [];
  for (let time = now - (now % step); axes.x(time) > LABEL_MARGIN_PERCENT; time -= step) {
    const position = { x: `${axes.x(time)}%`, y: "100%", dy: 17, "text-anchor": "middle" };
    if (axes.x(time) < 100 - LABEL_MARGIN_PERCENT) {
      labels.push(svg("text", position, timeLabel(Math.round(time), step)));
    }
  }
  return labels;
}

function timeLabel(time, step) {
  if (step < 60) return formatTime(time);
  if (step < 86_400) return formatTime(time).slice(0, "HH:MM".length);
  return new Date(time * 1000).toLocaleDateString("en-GB", { day: "numeric", month: "short" });
}

function seriesPaths(chart, series, points, axes) {
  let line = "";
  let area = "";
  for (const run of unbrokenRuns(chart, series, points)) {
    const xs = run.map((point) => axes.x(point.time).toFixed(2));
    const ys = run.map((point) => axes.y(series.valueAt(point)).toFixed(2));
    const moves = xs.map((x, index) =>
      chart.isStepped ? `H${x}V${ys[index]}` : `L${x},${ys[index]}`,
    );
    const path = `M${xs[0]},${ys[0]}${moves.join("")}`;
    line += path;
    area += `${path}V100H${xs[0]}Z`;
  }
  return [
    series.isFilled && svg("path", { class: `area ${series.colour}`, d: area }),
    svg("path", { class: `series ${series.colour}`, d: line }),
  ];
}

function unbrokenRuns(chart, series, points) {
  const runs = [];
  let previous = null;
  for (const point of points.filter((one) => series.valueAt(one) !== null)) {
    const continues = previous && (chart.isSparse || point.time - previous.time <= MAX_GAP_S);
    if (!continues) runs.push([]);
    runs.at(-1).push(point);
    previous = point;
  }
  return runs;
}

function verticalLine(x, attributes = {}) {
  return svg("line", { x1: `${x}%`, x2: `${x}%`, y1: -4, y2: "100%", ...attributes });
}

function eventMarker(event, axes) {
  const x = axes.x(event.time);
  return svg(
    "g",
    { class: `marker ${event.kind}-event`, "data-key": event.id },
    svg("title", `${formatTime(event.time)} ${event.message}`),
    verticalLine(x),
    svg("circle", { cx: `${x}%`, cy: -8, r: 4 }),
  );
}

/** The point nearest to the pointer, or else the latest. */
function pointInFocus(points, axes) {
  if (pointerX === null) return points.at(-1);
  const distance = (point) => Math.abs(axes.x(point.time) - pointerX);
  return points.toSorted((a, b) => distance(a) - distance(b))[0];
}

/** The title, and a legend with the value of each series at `point`. */
function caption(chart, point) {
  const legend = chart.series.map(({ label, colour, valueAt }) => {
    const value = chart.format(point ? valueAt(point) : null);
    return html("span.row.small", html(`span.dot.${colour}`), html("span.muted", label), value);
  });
  const time = pointerX !== null && point && html("time", formatTime(point.time));
  return html("figcaption.row", html("h3", chart.title), time, legend);
}

function followPointer(event) {
  const { left, width } = event.currentTarget.getBoundingClientRect();
  pointerX = (100 * (event.clientX - left)) / width;
  redraw();
}

function forgetPointer() {
  pointerX = null;
  redraw();
}
