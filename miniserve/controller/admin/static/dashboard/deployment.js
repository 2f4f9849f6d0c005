// A deployment's page.

import { scaleButton } from "./actions.js";
import { link, servingLink } from "./addresses.js";
import { html } from "./dom.js";
import { errorsPanel } from "./errors.js";
import { eventsPanel } from "./events.js";
import { countOf, formatBytes, formatDuration, formatNumber, formatPercent } from "./format.js";
import { applicationTroubles, deploymentTroubles, replicasOf, sidesOf } from "./health.js";
import {
  badge,
  deploymentBadges,
  note,
  pageTitle,
  panel,
  table,
  trafficFigures,
  troubleCards,
} from "./parts.js";
import { rolloutPanel } from "./rollout.js";
import { slowestPanel } from "./slowest.js";
import { rangeSelect, trafficCharts } from "./timeline.js";

export function deploymentPage(status, app, deployment) {
  const names = [app.name, deployment.name];
  const selection = { app: app.name, deployment: deployment.name };
  const controls = html("span#controls.row.end", rangeSelect(), scaleButton(app, deployment));
  const url = deployment.name === app.ingress && servingLink(status, app);
  return [
    pageTitle(names, deploymentBadges(app, deployment), controls),
    html(
      "div#why",
      note(`Why ${countOf(deployment.target_num_replicas, "replica")}: ${deployment.why}`),
      url && note("It serves on ", url),
    ),
    troubleCards([app.name], applicationTroubles(app)),
    troubleCards(names, deploymentTroubles(deployment)),
    rolloutPanel(app, [deployment]),
    !deployment.canary && html("div#figures.card", trafficFigures(sidesOf(deployment))),
    trafficCharts(app, deployment),
    replicasPanel(app, deployment),
    errorsPanel(status, selection),
    slowestPanel(selection, 5),
    eventsPanel(selection, 30),
  ];
}

function replicasPanel(app, deployment) {
  const replicas = replicasOf(deployment);
  if (replicas.length === 0) return panel("replicas", "Replicas", note("None is running."));
  const columns = [
    ["Log and stacks", (replica) => link(app.name, deployment.name, replica.replica_id)],
    ["State", (replica) => badge(replica.state)],
    ["Version", (replica) => replica.app_version],
    ["Node", (replica) => replica.node_id ?? "waiting for one"],
    ["Memory", (replica) => formatBytes(replica.memory_bytes), "number"],
    ["CPU", (replica) => formatPercent(replica.cpu), "number"],
    ["Running", (replica) => formatNumber(replica.running), "number"],
    ["Oldest request", (replica) => formatDuration(replica.oldest_request_s), "number"],
  ];
  return panel(
    "replicas",
    "Replicas",
    table("Replicas", columns, replicas, (one) => one.replica_id),
  );
}
