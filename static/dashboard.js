// Refreshes the dashboards in place, and shows the figures of the step under the pointer. The pages work without it.
"use strict";

// Updates `old` to match `fresh`. It changes only what differs, so that focus, selection and scrolling stay where they are.
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!(old instanceof Element)) {
    if (!isSelected(old)) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  morphChildren(old, fresh);
}

function morphChildren(old, fresh) {
  const wanted = new Set([...fresh.children].map((child) => child.id));
  const byId = new Map();
  for (const child of [...old.children].filter((each) => each.id)) {
    if (wanted.has(child.id)) byId.set(child.id, child);
    else child.remove();
  }
  let at = old.firstChild;
  const drop = () => {
    const gone = at;
    at = at.nextSibling;
    gone.remove();
  };
  for (const next of [...fresh.childNodes]) {
    const match = next.id ? byId.get(next.id) : at?.id ? null : at;
    byId.delete(next.id);
    if (match?.nodeName !== next.nodeName) {
      old.insertBefore(next, at);
      continue;
    }
    while (at !== match && !at.id) drop();
    if (at === match) at = at.nextSibling;
    else old.insertBefore(match, at);
    morph(match, next);
  }
  while (at) drop();
}

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

htmx.defineExtension("morph", {
  handleSwap(style, target, fragment) {
    const focused = document.activeElement;
    const stamp = target.querySelector("time");
    showStep(null);
    morphChildren(target, fragment);
    // Moving a row takes its focus away.
    if (document.activeElement !== focused) focused.focus({ preventScroll: true });
    // Restart the delay of the stale notices, unless the time is selected: then the selection has frozen the whole page.
    if (!(stamp && isSelected(stamp))) {
      for (const notice of target.querySelectorAll(".stale")) {
        for (const animation of notice.getAnimations()) animation.currentTime = 0;
      }
    }
    showStep(pointerPosition);
    return [];
  },
});

document.addEventListener("htmx:beforeRequest", (event) => document.hidden && event.preventDefault());

// How far along the time axis the pointer is, from 0 to 1.
let pointerPosition = null;
const overall = new WeakMap();

function showStep(position) {
  const steps = document.querySelector("[data-times]")?.dataset.times.split("|").length;
  const step = Math.min(steps - 1, Math.floor(position * steps));
  for (const figure of document.querySelectorAll("[data-steps]")) {
    const text = figure.firstChild;
    if (isSelected(text)) continue;
    if (!overall.has(text)) overall.set(text, text.data);
    const shown = position === null ? overall.get(text) : figure.dataset.steps.split("|")[step];
    if (text.data !== shown) text.data = shown;
    if (position === null) overall.delete(text);
  }
  for (const cursor of document.querySelectorAll(".cursor")) {
    cursor.setAttribute("d", position === null ? "" : `M${(100 * (step + 0.5)) / steps} 0V100`);
  }
}

for (const type of ["pointermove", "pointerdown"]) {
  document.addEventListener(type, (event) => {
    const box = event.target.closest?.(".charts figure > svg")?.getBoundingClientRect();
    const position = box ? Math.max(0, (event.clientX - box.left) / box.width) : null;
    if (position !== pointerPosition) showStep((pointerPosition = position));
  });
}
