// The first page: what needs attention, and then every application.

import { link, servingLink } from "./addresses.js";
import { html } from "./dom.js";
import { eventsPanel } from "./events.js";
import { countOf } from "./format.js";
import { applicationTroubles, deploymentsOf, deploymentTroubles } from "./health.js";
import {
  applicationBadges,
  badge,
  deploymentTable,
  note,
  pageTitle,
  troubleCards,
} from "./parts.js";
import { describeCanary } from "./rollout.js";

const LISTED_EVENTS = 8;

export function overviewPage(status) {
  const apps = Object.values(status.applications);
  const counts = [
    countOf(apps.length, "application"),
    countOf(apps.flatMap(deploymentsOf).length, "deployment"),
    countOf(Object.keys(status.nodes).length, "node"),
  ];
  const cards = [...instanceCards(status), ...apps.flatMap(cardsOf)];
  const isUrgent = (card) => card.classList.contains("bad");
  cards.sort((a, b) => isUrgent(b) - isUrgent(a));
  const advice = [
    "No applications yet. Add one with ",
    html("code", "miniserve deploy MODULE:APP"),
    ".",
  ];
  return [
    pageTitle(["Overview"], note(`${counts.join(", ")} · miniserve ${status.version}`)),
    cards.length > 0 &&
      html("section#attention.columns", { "aria-label": "Needs attention" }, cards),
    apps.length === 0 && html("p.card", advice),
    apps.map((app) => applicationCard(status, app)),
    eventsPanel({}, LISTED_EVENTS),
  ];
}

function cardsOf(app) {
  return [
    ...troubleCards([app.name], applicationTroubles(app)),
    ...deploymentsOf(app).flatMap((one) =>
      troubleCards([app.name, one.name], deploymentTroubles(one)),
    ),
  ];
}

function instanceCards(status) {
  const lost = Object.keys(status.nodes).filter(
    (name) => status.nodes[name].status === "UNREACHABLE",
  );
  const troubles = [];
  if (lost.length > 0) {
    troubles.push({ kind: "unreachable", message: `No answer from node ${lost.join(", ")}.` });
  }
  if (status.config_file?.error) {
    troubles.push({ kind: "config file refused", message: status.config_file.error });
  }
  return troubleCards(
    [],
    troubles.map((trouble) => ({ ...trouble, colour: "bad" })),
  );
}

function applicationCard(status, app) {
  const heading = html(
    "div.row",
    html("h2", link(app.name)),
    applicationBadges(app),
    html("span.muted.small", `version ${app.version}`),
    html("span.end", servingLink(status, app)),
  );
  const canary = app.canary && html("p.row", badge("canary", "violet"), describeCanary(app));
  return html(
    "section.card.application",
    { "data-key": app.name },
    heading,
    canary,
    deploymentTable(app),
  );
}
