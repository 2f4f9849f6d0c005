// The charts of a deployment's traffic, and of a replica's memory.

import { read, redraw } from "./api.js";
import { lineChart } from "./charts.js";
import { html } from "./dom.js";
import { eventsOf } from "./events.js";
import { formatDuration, formatMebibytes, formatNumber } from "./format.js";

const RANGES = { 60: "Last minute", 300: "Last 5 minutes", 900: "Last 15 minutes" };
const MIN_MEMORY_RANGE_S = 60;
// Just above 2, which gives a chart of counts whole-number grid lines.
const MIN_TOP_OF_COUNTS = 2.1;

const TRAFFIC_CHARTS = [
  {
    title: "Requests a second",
    format: formatNumber,
    minTop: MIN_TOP_OF_COUNTS,
    series: [
      {
        label: "succeeded",
        colour: "blue",
        isFilled: true,
        valueAt: (point) => Math.max(0, point.rps - point.error_rps),
      },
      { label: "failed", colour: "bad", isFilled: true, valueAt: (point) => point.error_rps },
    ],
  },
  {
    title: "Latency",
    format: formatDuration,
    minTop: 0.01,
    series: [
      { label: "p50", colour: "blue", isFilled: true, valueAt: (point) => point.p50_s },
      { label: "p99", colour: "violet", valueAt: (point) => point.p99_s },
    ],
  },
  {
    title: "Load",
    format: formatNumber,
    minTop: MIN_TOP_OF_COUNTS,
    series: [
      { label: "in flight", colour: "blue", isFilled: true, valueAt: (point) => point.load },
      { label: "queued", colour: "busy", valueAt: (point) => point.queued },
    ],
  },
  {
    title: "Replicas",
    format: formatNumber,
    minTop: MIN_TOP_OF_COUNTS,
    isStepped: true,
    series: [
      { label: "ready", colour: "good", isFilled: true, valueAt: (point) => point.ready },
      { label: "target", colour: "muted", valueAt: (point) => point.target },
    ],
  },
];

const MEMORY_CHART = {
  title: "Memory",
  format: formatMebibytes,
  minTop: 10,
  isSparse: true,
  isStepped: true,
  series: [{ label: "PSS", colour: "violet", isFilled: true, valueAt: (point) => point.mebibytes }],
};

let seconds = 300;
/** The points that were last drawn, which outlive a restart of the controller. */
let shown = { key: null, points: [] };

export function rangeSelect() {
  const options = Object.entries(RANGES).map(([value, label]) =>
    html("option", { value, selected: Number(value) === seconds && "" }, label),
  );
  const onchange = (event) => {
    seconds = Number(event.target.value);
    redraw();
  };
  return html("select#range", { "aria-label": "Time range", onchange }, options);
}

/** During a canary, the old version's charts are on the left and the new one's on the right. */
export function trafficCharts(app, deployment) {
  const selection = { app: app.name, deployment: deployment.name };
  const answer = read("timeline", { ...selection, seconds }).value;
  const { now, points, canary_points } = answer ?? {
    now: Date.now() / 1000,
    points: [],
    canary_points: [],
  };
  const data = {
    now,
    seconds,
    points: withEarlierPoints(JSON.stringify(selection), points, now),
    events: eventsOf(selection).filter((event) => event.time > now - seconds),
  };
  const charts = TRAFFIC_CHARTS.map((chart) => {
    if (!deployment.canary) return lineChart(chart, data);
    const both = [...data.points, ...canary_points];
    return [
      lineChart({ ...chart, title: `${chart.title}, old` }, data, both),
      lineChart(
        { ...chart, title: `${chart.title}, new` },
        { ...data, points: canary_points },
        both,
      ),
    ];
  });
  return html("div#charts.columns", charts);
}

function withEarlierPoints(key, points, now) {
  const firstTime = points[0]?.time ?? now;
  const earlier = shown.key === key ? shown.points : [];
  const kept = earlier.filter(({ time }) => time > now - seconds && time < firstTime);
  shown = { key, points: [...kept, ...points] };
  return shown.points;
}

/** The replica's memory since it became ready, or null if it has not been measured. */
export function memoryChart(app, deployment, replicaId) {
  const query = { app: app.name, deployment: deployment.name, seconds: 1, memory: true };
  const { now, memory } = read("timeline", query).value ?? {};
  const samples = memory?.[replicaId] ?? [];
  if (samples.length === 0) return null;
  const points = samples.map(([time, bytes]) => ({ time, mebibytes: bytes / 2 ** 20 }));
  points.push({ ...points.at(-1), time: now });
  const range = Math.max(MIN_MEMORY_RANGE_S, now - points[0].time);
  return lineChart(MEMORY_CHART, { now, seconds: range, points, events: [] });
}
