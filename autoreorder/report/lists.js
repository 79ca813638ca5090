// The lists of waits, buffers and rewrites. Each row leads to the timeline.
const FIRST_ROWS = 10;
const MORE_ROWS = 500; // at a time; a browser lays out so many at once without a pause
const sum = (values) => values.reduce((total, value) => total + value, 0);

// A cell is its text, a smaller note under it, and what hovering shows.
const sourceCell = (source, note = "", before = "") => [`${before} ${withoutFolders(source)}`.trim(), note, source];

// The part of a sum that the tables above give for the same words, where that is less.
const ofWhich = (part, total, format, what) => (part && format(part) !== format(total) ? `, of which ${format(part)} for this ${what}` : "");

const LISTS = {
  waits: {
    columns: ["Each step", "Transfer", "In the model", "Reason", "Source"],
    rowsOf: (track) => track.waits.map(({ transfer }) => transfer.pause ?? transfer),
    cellsOf(item) {
      const { label, wait, sequence } = item.transfer ?? item;
      const others = Object.entries(wait.shares).filter(([reason, ns]) => reason !== wait.reason && ns >= wait.cost / 20);
      return [
        [formatTime(wait.cost), wait.runs > 1 && counted(wait.runs, "time")],
        [label.name, [label.kind, label.detail].filter(Boolean).join(" of ")],
        [label.layer, listed(withoutTrips(sequence.title) || label.pass, !label.detail.includes(label.axis) && `along ${label.axis}`)],
        [wait.reason, [wait.detail, ...others.map(([reason, ns]) => `${formatTime(ns)} of it: ${reason}`)].join("\n")],
        sourceCell(wait.source, wait.inFunction, wait.sourceNote),
      ];
    },
    heading(found) {
      const waits = found.map((item) => (item.transfer ?? item).wait);
      const total = sum(waits.map((each) => each.cost));
      const forReason = sum(waits.map(({ shares }) => (Object.hasOwn(shares, wanted()) ? shares[wanted()] : 0)));
      const forLayer = sum(waits.map((each) => each.cost * shareOfLayer(each)));
      const part = ofWhich(forReason, total, formatTime, "reason") + ofWhich(forLayer, total, formatTime, "name");
      return `${counted(waits.length, wanted() ? "matching wait" : "wait")}, ${formatTime(total)} each step${part}`;
    },
  },
  buffers: {
    columns: ["Size", "Made by", "In the model", "Last used by", "Source"],
    rowsOf: (track) => track.buffers,
    cellsOf: (each) => [
      [formatSize(each.bytes)],
      [each.name, each.shape],
      [each.layer, listed(each.pass, each.axis)],
      [each.lastUser],
      sourceCell(each.source),
    ],
    heading(found, track) {
      if (!wanted()) return track.memory.heading;
      const [total, forLayer] = [sum(found.map((each) => each.bytes)), Math.round(sum(found.map((each) => each.bytes * shareOfLayer(each))))];
      return `${counted(found.length, "matching buffer")} of ${formatSize(total)}${ofWhich(forLayer, total, formatSize, "name")}`;
    },
  },
  rewrites: {
    columns: ["Size", "Array or collective", "Rewrite", "Takes in each step", "Source"],
    track: tracks.at(-1),
    rowsOf: (track) => track.rewrites.toSorted((a, b) => b.bytes - a.bytes),
    cellsOf: (each) => [[formatSize(each.bytes)], [each.name], [each.kind, each.detail], [formatTime(each.cost)], sourceCell(each.source)],
    heading: (found) => counted(found.length, wanted() ? "matching rewrite" : "rewrite"),
  },
};

function listRow(item, cells, columns) {
  const row = element("tr");
  for (const [at, column] of columns) {
    const [text, note, title = ""] = cells[at];
    const cell = row.appendChild(Object.assign(element("td", "", at ? "" : "number"), { title }));
    // A button gives the row its keys. Its click reaches the row.
    cell.append(at === 1 ? Object.assign(element("button", text, "link"), { type: "button", id: `item-${item.id}` }) : text);
    if (note) cell.append(element("small", note));
    cell.dataset.column = column;
  }
  row.addEventListener("click", () => {
    if (getSelection().isCollapsed || !row.contains(getSelection().anchorNode)) goTo(item);
  });
  return row;
}

function showList(name, list) {
  const track = list.track ?? tracks[view.listed];
  const found = list.rowsOf(track).filter(isMatch);
  const shown = found.slice(0, (list.count ??= FIRST_ROWS));
  const cells = shown.map(list.cellsOf);
  const columns = [...list.columns.entries()].filter(([at]) => cells.some((each) => each[at][0] || each[at][1]));
  const [table, heading] = [element("table"), list.heading(found, track)];
  table.createTHead().insertRow().append(...columns.map(([at, column]) => element("th", column, at ? "" : "number")));
  table.createTBody().append(...shown.map((item, at) => listRow(item, cells[at], columns)));
  byId(name).replaceChildren(element("h3", tracks.length > 1 ? `${track.title}: ${heading}` : heading), table);
  const left = found.length - shown.length;
  if (!left) return;
  const showMore = () => {
    list.count = shown.length + MORE_ROWS;
    showList(name, list);
    byId(`item-${found[shown.length].id}`).focus();
  };
  const size = name === "buffers" ? ` (${formatSize(sum(found.slice(shown.length).map((each) => each.bytes)))} are left)` : "";
  byId(name).append(button(`Show ${Math.min(left, MORE_ROWS)} more${size}`, showMore, "more"));
}

function showLists() {
  for (const [name, list] of Object.entries(LISTS)) if (byId(name)) showList(name, list);
  [...byId("orders").children].forEach((each, at) => (each.ariaPressed = at === view.listed));
}
