// The pages work without this. It refreshes them in place, and reads a chart's step under the pointer.
"use strict";

// Changes only what differs, so that focus, selection and scrolling stay where they are.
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
  const named = new Map();
  for (const child of [...old.children].filter((each) => each.id)) {
    if (wanted.has(child.id)) named.set(child.id, child);
    else child.remove();
  }
  let at = old.firstChild;
  const drop = () => {
    const gone = at;
    at = at.nextSibling;
    gone.remove();
  };
  for (const next of [...fresh.childNodes]) {
    const match = next.id ? named.get(next.id) : at?.id ? null : at;
    named.delete(next.id);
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
    // A notice of staleness is revealed by an animation. If even the time is selected, so is everything.
    if (!(stamp && isSelected(stamp))) {
      for (const notice of target.querySelectorAll(".stale")) {
        for (const animation of notice.getAnimations()) animation.currentTime = 0;
      }
    }
    showStep(pointedAt);
    return [];
  },
});

document.addEventListener("htmx:beforeRequest", (event) => document.hidden && event.preventDefault());

// How far along the time axis the pointer is, from 0 to 1.
let pointedAt = null;
const overall = new WeakMap();

function showStep(share) {
  const steps = document.querySelector("[data-times]")?.dataset.times.split("|").length;
  const step = Math.min(steps - 1, Math.floor(share * steps));
  for (const figure of document.querySelectorAll("[data-steps]")) {
    const text = figure.firstChild;
    if (isSelected(text)) continue;
    if (!overall.has(text)) overall.set(text, text.data);
    const shown = share === null ? overall.get(text) : figure.dataset.steps.split("|")[step];
    if (text.data !== shown) text.data = shown;
    if (share === null) overall.delete(text);
  }
  for (const cursor of document.querySelectorAll(".cursor")) {
    cursor.setAttribute("d", share === null ? "" : `M${(100 * (step + 0.5)) / steps} 0V100`);
  }
}

for (const type of ["pointermove", "pointerdown"]) {
  document.addEventListener(type, (event) => {
    const box = event.target.closest?.(".charts figure > svg")?.getBoundingClientRect();
    const share = box ? Math.max(0, (event.clientX - box.left) / box.width) : null;
    if (share !== pointedAt) showStep((pointedAt = share));
  });
}
