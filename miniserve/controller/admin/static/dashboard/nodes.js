// The page of the nodes: their resources, replicas and templates.

import { link } from "./addresses.js";
import { html } from "./dom.js";
import { formatBytes, formatDuration, formatNumber } from "./format.js";
import { deploymentsOf, replicasOf } from "./health.js";
import { badge, bar, note, pageTitle, table } from "./parts.js";

export function nodesPage(status) {
  const placed = Object.values(status.applications).flatMap((app) =>
    deploymentsOf(app).flatMap((deployment) =>
      replicasOf(deployment).map(({ node_id, replica_id }) => ({
        node_id,
        link: link(app.name, deployment.name, replica_id),
      })),
    ),
  );
  const byNode = Map.groupBy(placed, (replica) => replica.node_id);
  const links = (name) =>
    html(
      "p.row.small",
      (byNode.get(name) ?? []).map((one) => one.link),
    );
  const cards = Object.entries(status.nodes).map(([name, node]) =>
    html(
      "section.card",
      { "data-key": name },
      html("div.row", html("h2", name), badge(node.status), html("span.muted.small", node.host)),
      reservation(node, "CPU"),
      reservation(node, "GPU"),
      links(name),
      node.templates.length > 0 && templateTable(name, node.templates),
    ),
  );
  const obstacles = Object.entries(status.pending_nodes).map(([name, why]) =>
    note(`${name}: ${why}`),
  );
  if (byNode.has(null) || obstacles.length > 0) {
    cards.push(html("section.card", html("h2", "Waiting for a node"), links(null), obstacles));
  }
  return [pageTitle(["Nodes"]), html("div#nodes.columns", cards)];
}

/** A bar and a caption for how much of a resource is reserved, if the node has any of it. */
function reservation(node, resource) {
  const total = node.resources[resource];
  if (!total) return null;
  const reserved = total - (node.free[resource] ?? 0);
  const caption = `${formatNumber(reserved)} of ${formatNumber(total)} ${resource} reserved`;
  return [bar({ share: reserved / total, colour: "blue" }), html("p.muted.small", caption)];
}

function templateTable(nodeName, templates) {
  const holds = (one) =>
    one.kind === "model" ? `the model of ${one.deployments}` : one.libraries.join(", ");
  const columns = [
    ["Template of", (template) => link(template.app)],
    ["Holds", holds, "prose"],
    ["Memory", (template) => formatBytes(template.memory_bytes), "number"],
    ["Saves", (template) => formatDuration(template.saved_s), "number"],
  ];
  return table(`Templates on ${nodeName}`, columns, templates, (template) => template.id);
}
