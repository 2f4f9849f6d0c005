// The address of each page. It is in the URL's fragment, so the server has only one page to serve.
//
//   #/apps/APP/DEPLOYMENT/REPLICA, and each shorter form
//   #/requests/ID

import { html } from "./dom.js";

export function addressOf(...path) {
  return `#/${path.map((part) => encodeURIComponent(part.toWellFormed())).join("/")}`;
}

export function currentPath() {
  const parts = location.hash.slice(1).split("/").filter(Boolean);
  try {
    return parts.map(decodeURIComponent);
  } catch {
    return parts; // A stray "%" was typed. No page has that address, and the page says so.
  }
}

/** A link to an application, to a deployment in it, or to a replica of that. */
export function link(...names) {
  return html("a", { href: addressOf("apps", ...names) }, names.at(-1));
}

export function requestLink(id) {
  return html("a", { href: addressOf("requests", id), "data-key": id }, id);
}

/** A link to where the application serves, or null if it does not serve HTTP. */
export function servingLink(status, app) {
  if (app.route_prefix === null || status.proxy_location === "Disabled") return null;
  const { host, port, ssl_certfile } = status.http_options;
  let name = host.includes(":") ? `[${host}]` : host;
  if (["0.0.0.0", "::", ""].includes(host)) name = location.hostname;
  const url = `${ssl_certfile ? "https" : "http"}://${name}:${port}${app.route_prefix}`;
  return html("a.url", { href: url, rel: "noreferrer", target: "_blank" }, url);
}
