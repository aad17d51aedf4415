export type Manifest = { scripts?: Record<string, unknown> } & Record<string, unknown>

/** Parses a `package.json`. Returns undefined if `text` is not valid JSON. */
export function parseManifest(text: string): Manifest | undefined {
  try {
    return (JSON.parse(text.replace(/^\uFEFF/, '')) as Manifest | null) ?? undefined
  } catch {
    return undefined
  }
}
