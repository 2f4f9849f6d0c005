// The slowest recent requests, each with the time that it waited and ran in every deployment.

import { link, requestLink } from "./addresses.js";
import { read } from "./api.js";
import { html, openKeys } from "./dom.js";
import { formatDuration, formatTime } from "./format.js";
import { bar, note, panel, pending, table } from "./parts.js";

const INDENT_PX = 14;

/** The requests that were last drawn. They are not replaced while one is open. */
let shown = [];

export function slowestPanel(selection, limit) {
  const answer = read("slowest", { ...selection, limit });
  if (openKeys("slowest").size === 0) shown = answer.value ?? [];
  const placeholder = pending(answer) ?? note("No request has ended in that time.");
  const content = shown.length > 0 ? shown.map(requestEntry) : placeholder;
  return panel("slowest", "Slowest requests of the last 15 minutes", content);
}

function requestEntry(request) {
  const [first] = request.steps;
  const summary = html(
    "summary",
    html("strong", formatDuration(request.latency_s)),
    ` ${first.app} ${first.name} `,
    html("time", formatTime(request.time)),
    html("span.line.muted.small", largestPart(request.steps)),
  );
  const origin = request.request_id && html("p.small", "Request ", requestLink(request.request_id));
  const key = JSON.stringify([request.request_id, request.time, request.latency_s]);
  return html("details.entry", { "data-key": key }, summary, stepTable(request), origin);
}

function largestPart(steps) {
  const parts = steps.flatMap((step) => {
    const place = step.batch_size ? `a batch of ${step.name}` : step.deployment;
    return [
      { seconds: step.wait_s, activity: `waiting for ${place}` },
      { seconds: step.own_s, activity: `running in ${place}` },
    ];
  });
  const [{ seconds, activity }] = parts.toSorted((a, b) => b.seconds - a.seconds);
  return `${formatDuration(seconds)} ${activity}`;
}

export function stepTable({ steps }) {
  const total = Math.max(...steps.map((step) => step.began_s + step.wait_s + step.run_s));
  const waterfall = (step) =>
    bar(
      { share: step.began_s / total, colour: "gap" },
      { share: step.wait_s / total, colour: "busy" },
      { share: step.run_s / total, colour: "blue" },
    );
  const legend = [html("span.busy", "waiting"), " and ", html("span.blue", "running")];
  const columns = [
    ["Call", stepName],
    ["Replica", (step) => step.replica_id && link(step.app, step.deployment, step.replica_id)],
    ["Status", (step) => html(step.status >= 400 ? "span.bad" : "span", String(step.status))],
    ["Waited", (step) => formatDuration(step.wait_s), "number"],
    ["Ran", (step) => formatDuration(step.run_s), "number"],
    ["Itself", (step) => formatDuration(step.own_s), "number"],
    [legend, waterfall, "waterfall"],
  ];
  return table("Steps of the request", columns, steps, (_, index) => index);
}

function stepName(step) {
  let name = `${step.deployment} ${step.name}`;
  if (step.batch_size) name = `batch of ${step.batch_size} in ${step.name}`;
  return html("span", { style: { paddingLeft: `${INDENT_PX * step.depth}px` } }, name);
}
