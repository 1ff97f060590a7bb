// Shows Markdown. markdown-it only parses: its tokens become elements here, so no HTML is ever read.

import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";
import markdownIt from "./vendor/markdown-it.esm.min.mjs";

// Entities are HTML, so they stay as written. A link's definition would vanish from the text.
const parser = markdownIt({ html: false, linkify: true }).disable(["entity", "reference"]);
// A link to any other address stays text, so it can neither run a script nor call this server.
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);

/** Call it again as the text grows. */
export function showMarkdown(target, text) {
  update(target, build(parser.parse(text, {}), element("div")));
}

function build(tokens, root) {
  let parent = root;
  for (const token of tokens.filter(({ hidden }) => !hidden)) {
    if (token.nesting === 1) parent = parent.appendChild(container(token));
    else if (token.nesting === -1) parent = parent.parentNode;
    else if (token.type === "inline") build(token.children, parent);
    else parent.append(leaf(token, parent));
  }
  return root;
}

function container(token) {
  if (token.type === "link_open") return link(token.attrGet("href"));
  // The page's own headings have the first two levels.
  if (token.type === "heading_open") return element(`h${Math.min(6, Number(token.tag[1]) + 2)}`);
  const made = element(token.tag);
  const [start, alignment] = [token.attrGet("start"), token.attrGet("style")];
  if (start !== null) made.start = start;
  // The content security policy forbids the style attribute that a table's cell comes with.
  if (alignment) made.className = alignment.replace("text-align:", "align-");
  return made;
}

function leaf(token, parent) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return codeBlock(token);
    case "code_inline":
      return element("code", "", token.content);
    case "hr":
      return element("hr");
    case "softbreak":
    case "hardbreak":
      return "\n";
    case "image": {
      // To load an image would send its address, which the model chose, to another host.
      const name = token.content ? `Image: ${token.content}` : "Image";
      return parent.closest("a") ? name : link(token.attrGet("src"), name);
    }
    default:
      return token.content;
  }
}

function link(href, ...children) {
  const attributes = { href, title: href, target: "_blank", rel: "noopener noreferrer" };
  return Object.assign(element("a", "", ...children), attributes);
}

function codeBlock({ content, info }) {
  const code = element("code", "", content.replace(/\n$/, ""));
  const lines = element("pre", "", code);
  lines.tabIndex = 0; // Long lines can then be scrolled by keyboard.
  const copy = copyButton("Copy code", () => code.textContent);
  return element("div", "code", element("header", "", element("span", "", info.trim()), copy), lines);
}

/** Changes only the nodes that differ, so a selection, the focus and a click outlast a new token. */
function update(shown, wanted) {
  const nodes = [...wanted.childNodes];
  nodes.forEach((node, index) => {
    const old = shown.childNodes[index];
    if (!old) shown.append(node);
    else if (old.isEqualNode(node)) return;
    else if (isContinuation(old, node)) old.appendData(node.data.slice(old.length));
    else if (!old.cloneNode().isEqualNode(node.cloneNode())) old.replaceWith(node);
    else if (!old.matches("button")) update(old, node); // A button may be saying "Copied".
  });
  while (shown.childNodes.length > nodes.length) shown.lastChild.remove();
}

const isContinuation = (old, node) =>
  old instanceof Text && node instanceof Text && node.data.startsWith(old.data);
