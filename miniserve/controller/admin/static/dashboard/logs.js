// Log lines.

import { html } from "./dom.js";
import { formatDateTime } from "./format.js";
import { note, pending } from "./parts.js";

/** `answer` is from the route `logs`. The view starts at the end, and stays there until scrolled. */
export function logView(answer, { showsProcess = false, ifEmpty }) {
  if (!answer.value) return pending(answer);
  if (answer.value.length === 0) return note(ifEmpty);
  const lines = answer.value.map(({ time, process, node_id, text }) =>
    html(
      "span",
      { "data-key": `${node_id} ${time}` },
      html("span.muted", `${formatDateTime(time)} `, showsProcess && `${process} `),
      `${text}\n`,
    ),
  );
  return html("div.log", { role: "region", "aria-label": "Log", tabindex: 0 }, html("pre", lines));
}
