// Small parts that several pages use.

import { link } from "./addresses.js";
import { html } from "./dom.js";
import {
  formatBytes,
  formatDateTime,
  formatDuration,
  formatNumber,
  formatPercent,
  formatStatus,
} from "./format.js";
import {
  applicationTroubles,
  colourOf,
  deploymentsOf,
  deploymentTroubles,
  figuresOf,
  sidesOf,
  wasRolledBack,
} from "./health.js";

export function badge(status, colour = colourOf(status)) {
  return html(`span.badge.${colour}`, formatStatus(status));
}

/** A badge for each kind of trouble. They replace a good status, so that nothing is falsely green. */
function badges(status, troubles) {
  const byKind = new Map(troubles.map(({ kind, colour }) => [formatStatus(kind), colour]));
  const isReplaced = colourOf(status) === "good" || byKind.has(formatStatus(status));
  const showsStatus = byKind.size === 0 || !isReplaced;
  return [showsStatus && badge(status), [...byKind].map(([kind, colour]) => badge(kind, colour))];
}

export function deploymentBadges(app, deployment) {
  const troubles = deploymentTroubles(deployment);
  if (wasRolledBack(app)) troubles.push({ kind: "rolled back", colour: "bad" });
  return [badges(deployment.status, troubles), deployment.canary && badge("canary", "violet")];
}

export function applicationBadges(app) {
  const own = applicationTroubles(app).filter(({ colour }) => colour === "bad");
  return badges(app.status, [...own, ...deploymentsOf(app).flatMap(deploymentTroubles)]);
}

export function dateTime(epochSeconds) {
  return html("time", formatDateTime(epochSeconds));
}

export function panel(id, title, ...children) {
  return html(`section#${id}.card`, html("h2", title), children);
}

export function note(...children) {
  return html("p.muted", ...children);
}

/** What to show in place of a route's answer, or null once there is one. */
export function pending({ value, error }) {
  if (value) return null;
  return error ? html("p.bad", error.message) : note("Loading…");
}

/** The heading. All but the last of `names` link to the application or deployment that they name. */
export function pageTitle(names, ...children) {
  const parents = names.slice(0, -1).map((_, index) => [link(...names.slice(0, index + 1)), " / "]);
  return html("div#title.row", html("h1", parents, names.at(-1)), children);
}

export function missingPage(message) {
  const way = html("a", { href: "#/" }, "Go to the overview.");
  return [pageTitle(["Not found"]), html("p.card", `${message} `, way)];
}

/** A horizontal bar. Each segment has a `colour`, and a `share` of the width from 0 to 1. */
export function bar(...segments) {
  const spans = segments.map(({ share, colour }) =>
    html(`span.${colour}`, { style: { width: `${100 * share}%` } }),
  );
  return html("div.bar", spans);
}

/** A column is `[heading, cellOf, className]`. A table that is too wide scrolls by itself. */
export function table(label, columns, items, keyOf) {
  const headings = columns.map(([heading, , name = ""]) =>
    html(`th.${name}`, { scope: "col" }, heading),
  );
  const rows = items.map((item, index) => {
    const cells = columns.map(([, cellOf, name = ""]) => html(`td.${name}`, cellOf(item)));
    return html("tr", { "data-key": keyOf(item, index) }, cells);
  });
  const content = html("table", html("thead", html("tr", headings)), html("tbody", rows));
  return html("div.scroller", { role: "region", "aria-label": label, tabindex: 0 }, content);
}

/** Each figure is `[label, text, colour]`. */
export function figureList(figures) {
  const items = figures.map(([label, text, colour]) =>
    html("div", html("dt", label), html(`dd.${colour || ""}`, text)),
  );
  return html("dl.figures", items);
}

export function trafficFigures(sides) {
  const figures = figuresOf(sides);
  return figureList([
    ["Replicas ready", figures.ready],
    ["Running", formatNumber(figures.running)],
    ["Queued", formatNumber(figures.queued), figures.queued > 0 && "busy"],
    ["Requests / s", formatNumber(figures.rps)],
    ["Failed", formatPercent(figures.failedShare), figures.failedShare > 0 && "bad"],
    ["Latency p50", formatDuration(figures.p50)],
    ["Latency p99", formatDuration(figures.p99)],
  ]);
}

export function deploymentTable(app) {
  const rows = deploymentsOf(app).map((one) => ({ deployment: one, ...figuresOf(sidesOf(one)) }));
  const failed = (share) => html(share > 0 ? "strong.bad" : "span", formatPercent(share));
  const columns = [
    ["Deployment", (row) => link(app.name, row.deployment.name)],
    ["Status", (row) => deploymentBadges(app, row.deployment)],
    ["Ready", (row) => row.ready, "number.minor"],
    ["Running", (row) => formatNumber(row.running), "number.minor"],
    ["Queued", (row) => formatNumber(row.queued), "number.minor"],
    ["Req / s", (row) => formatNumber(row.rps), "number.minor"],
    ["Failed", (row) => failed(row.failedShare), "number"],
    ["p99", (row) => formatDuration(row.p99), "number"],
    ["Memory", (row) => formatBytes(row.memory), "number.minor"],
  ];
  const label = `Deployments of ${app.name}`;
  return html(
    "div.deployments",
    table(label, columns, rows, (row) => row.deployment.name),
  );
}

/** A card for each trouble. `names` is the application, and perhaps the deployment, that has it. */
export function troubleCards(names, troubles) {
  return troubles.map(({ kind, message, colour, replica_id }) => {
    const subject = names.map((_, index) => [
      index > 0 && " / ",
      link(...names.slice(0, index + 1)),
    ]);
    const replica = replica_id && html("span.end", link(...names, replica_id));
    return html(
      `div.card.trouble.${colour}`,
      { "data-key": JSON.stringify([names, kind, replica_id]) },
      html("div.row", badge(kind, colour), html("strong", subject), replica),
      foldedMessage(message),
    );
  });
}

/** The lines after the first are folded away if they are many, as those of a traceback are. */
export function foldedMessage(message) {
  const [first, ...others] = message.trim().split("\n");
  if (others.length <= 2) return [first, ...others].map((line) => html("p", line));
  return html("details", html("summary", first), html("pre", others.join("\n")));
}
