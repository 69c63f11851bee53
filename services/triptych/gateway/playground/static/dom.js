// Builds and finds elements. A string always becomes a text node, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export const button = (label, onclick, className = "quiet") =>
  element("button", { type: "button", className, onclick }, label);

export const notice = (title, text, action) =>
  element("div", { className: "notice" }, element("div", {}, element("strong", {}, title), text), action);

/** Returns a line that counts the seconds of a wait for as long as it is on the page. */
export function busyLine(label) {
  const start = performance.now();
  // Hidden from screen readers, which would announce every second.
  const seconds = element("span", { ariaHidden: "true" });
  const line = element("p", { className: "busy" }, label, seconds);
  const timer = setInterval(() => {
    seconds.textContent = ` ${Math.round((performance.now() - start) / 1000)} s`;
    if (!line.isConnected) clearInterval(timer);
  }, 1000);
  return line;
}

export function download(blob, name) {
  const link = element("a", { href: URL.createObjectURL(blob), download: name });
  link.click();
  URL.revokeObjectURL(link.href);
}
