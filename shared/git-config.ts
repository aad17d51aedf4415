export interface GitConfigEntry {
  /** The section's header line, such as `[includeIf "gitdir:~/work/"]`. */
  header: string
  /** Lower-case `section.name`, without the subsection. */
  key: string
  /** As written, with its quotes and comment. */
  rawValue: string
}

const SECTION_HEADER = /^\s*(\[([\w-]+)(?:\.[\w.-]*|\s+"(?:[^"\\]|\\.)*")?\])/
const VARIABLE = /^\s*([a-z][\w-]*)\s*(?:=(.*)|[#;].*)?$/i

/** Lists the variables of a git config file. It does not follow includes. */
export function parseGitConfig(text: string): GitConfigEntry[] {
  const entries: GitConfigEntry[] = []
  let header = ''
  let section = ''
  for (const line of text.replace(/\\\r?\n/g, '').split(/\r?\n/)) {
    const headerMatch = SECTION_HEADER.exec(line)
    if (headerMatch) [, header = '', section = ''] = headerMatch
    const [, name, rawValue = 'true'] = VARIABLE.exec(line.slice(headerMatch?.[0].length)) ?? []
    if (name) entries.push({ header, key: `${section}.${name}`.toLowerCase(), rawValue: rawValue.trim() })
  }
  return entries
}

/** Removes the quotes, escapes and trailing comment of a value. */
export function decodeGitValue(rawValue: string): string {
  const [value = ''] = /^(?:"(?:[^"\\]|\\.)*"|\\.|[^"#;])*/.exec(rawValue) ?? []
  return value.trimEnd().replace(/\\(.)|"/g, '$1')
}

export function isGitInclude({ key }: GitConfigEntry): boolean {
  return key === 'include.path' || key === 'includeif.path'
}
