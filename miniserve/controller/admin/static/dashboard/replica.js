// A replica's page. The log of a replica that has ended can still be read.

import { read, redraw } from "./api.js";
import { html } from "./dom.js";
import {
  formatBytes,
  formatDateTime,
  formatDuration,
  formatNumber,
  formatPercent,
  formatTime,
} from "./format.js";
import { deploymentTroubles, replicasOf } from "./health.js";
import { logView } from "./logs.js";
import { badge, figureList, note, pageTitle, panel, pending, troubleCards } from "./parts.js";
import { memoryChart } from "./timeline.js";

// The controller waits 6 s for a node.
const NODE_TIMEOUT_MS = 10_000;

export function replicaPage(app, deployment, replicaId) {
  const names = [app.name, deployment.name];
  const query = { app: app.name, deployment: deployment.name, replica: replicaId };
  const lines = read("logs", query, { timeoutMs: NODE_TIMEOUT_MS });
  const log = panel("log", "Log", logView(lines, { ifEmpty: "It has written nothing." }));
  const replica = replicasOf(deployment).find((one) => one.replica_id === replicaId);
  if (!replica) {
    return [pageTitle([...names, replicaId]), note(`No replica ${replicaId} is running.`), log];
  }
  const troubles = deploymentTroubles(deployment).filter((one) => one.replica_id === replicaId);
  const figures = figureList([
    ["Memory", formatBytes(replica.memory_bytes)],
    ["CPU", formatPercent(replica.cpu)],
    ["Running", formatNumber(replica.running)],
    ["Oldest request", formatDuration(replica.oldest_request_s)],
  ]);
  return [
    pageTitle([...names, replicaId], troubles.length === 0 && badge(replica.state)),
    note(describeProcess(replica)),
    troubleCards(names, troubles),
    html("div#figures.card", figures),
    memoryChart(app, deployment, replicaId),
    stacksPanel(query),
    log,
  ];
}

function describeProcess({ pid, node_id, app_version, start_time_s }) {
  if (node_id === null) return "It is waiting for a node.";
  const start = start_time_s ? `, started at ${formatDateTime(start_time_s)}` : "";
  return `Version ${app_version ?? "unknown"}, process ${pid ?? "unknown"} on node ${node_id}${start}`;
}

/** Stacks are taken when the page opens and on request, so that they hold still to be read. */
function stacksPanel(query) {
  const answer = read("stacks", query, { once: true, timeoutMs: NODE_TIMEOUT_MS });
  const onclick = () => {
    answer.refresh();
    redraw();
  };
  const taken = answer.answerTime && `taken at ${formatTime(answer.answerTime)}`;
  const heading = html(
    "div.row",
    html("h2", "Stacks"),
    html("span.muted.small", answer.isLoading ? "taking…" : taken),
    html("button.end", { type: "button", onclick }, "Take again"),
  );
  return html(
    "section#stacks.card",
    heading,
    pending(answer) ?? html("pre", answer.value[0].stacks),
  );
}
