// What is on view lives in the address, so a view can be bookmarked and Back works.

export const route = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** The address of this view with some changes. An empty value drops its setting. */
export function link(changes) {
  const settings = Object.entries({ ...route(), ...changes }).filter(([, value]) => value);
  return `#${new URLSearchParams(settings)}`;
}
