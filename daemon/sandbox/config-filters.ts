// Each filter keeps the settings that an allow-list names, so an unknown setting is never passed on.
import { XMLBuilder, XMLParser } from 'fast-xml-parser'
import * as toml from 'smol-toml'
import * as yaml from 'yaml'

/** Returns the text of a config file without the settings that are not allowed. Throws on a syntax error. */
export type ConfigFilter = (text: string) => string

/** For `key = value` files. An indented line continues the value before it, as in `pip.conf`. */
export function filterLines(allowedKey: RegExp): ConfigFilter {
  return (text) =>
    text
      .split(/\r?\n(?![ \t]+(?:\w+:\/\/|[^\s=]+\r?(?:\n|$)))/)
      .filter((entry) => {
        const [, key = ''] = /^\s*"?(\[[^\]]*\]|@[^\s="]+|[^\s=:"]+)/.exec(entry) ?? []
        return key.startsWith('[') || allowedKey.test(key)
      })
      .map((entry) => `${entry}\n`)
      .join('')
}

/** Keeps the scalars whose dotted path, without array indexes, matches `allowedPath`. */
function pickPaths(value: unknown, allowedPath: RegExp, path = ''): unknown {
  if (Array.isArray(value)) {
    const items = value.map((item) => pickPaths(item, allowedPath, path)).filter((item) => item !== undefined)
    return items.length > 0 ? items : undefined
  }
  if (typeof value !== 'object' || value === null) return allowedPath.test(path) ? value : undefined
  const entries = Object.entries(value)
    .map(([key, child]) => [key, pickPaths(child, allowedPath, path ? `${path}.${key}` : key)])
    .filter(([, child]) => child !== undefined)
  return entries.length > 0 ? Object.fromEntries(entries) : undefined
}

export function filterToml(allowedPath: RegExp): ConfigFilter {
  return (text) => toml.stringify(pickPaths(toml.parse(text), allowedPath) ?? {})
}

/** Lines are not folded, because `stripCredentials` matches a URL only within one line. */
export function filterYaml(allowedPath: RegExp): ConfigFilter {
  return (text) =>
    yaml.stringify(pickPaths(yaml.parse(text, { logLevel: 'error' }), allowedPath) ?? {}, { lineWidth: 0 })
}

/** The result keeps the element `rootName` even if it is empty, because a document needs one. */
export function filterXml(rootName: string, allowedPath: RegExp): ConfigFilter {
  return (text) => {
    const settings = pickPaths(new XMLParser({ parseTagValue: false }).parse(text), allowedPath)
    return new XMLBuilder({ format: true }).build(settings ?? { [rootName]: '' })
  }
}
