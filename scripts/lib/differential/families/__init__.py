"""One generator per family of commands. To add one, write a module with a FAMILY and list it here."""

from differential.families import acl, bitmaps, generic, geo, hashes, hyperloglog, lists, sets, streams, strings, zsets

FAMILIES = {
    "strings": strings.FAMILY,
    "bitmaps": bitmaps.FAMILY,
    "generic": generic.FAMILY,
    "lists": lists.FAMILY,
    "sets": sets.FAMILY,
    "hashes": hashes.FAMILY,
    "zsets": zsets.FAMILY,
    "geo": geo.FAMILY,
    "streams": streams.FAMILY,
    "hyperloglog": hyperloglog.FAMILY,
    "acl": acl.FAMILY,
}
