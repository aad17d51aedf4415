import type { Resource } from './define.ts'
import { overviewResources } from './overview.ts'
import { sessionResources } from './sessions.ts'
import { taskResources } from './tasks.ts'

export const resources: Resource[] = [...overviewResources, ...taskResources, ...sessionResources]

export const isTemplate = ({ uri }: Resource) => uri.includes('{')
export const isSidecarUri = (uri: string) => /^dsh:/i.test(uri)

/** Returns the fields that `resources/list` and `resources/templates/list` have in common. */
export function describeResource({ name, description, mimeType }: Resource) {
  return { name, description, mimeType: mimeType ?? 'application/json' }
}

const patterns = resources.map((resource) => ({
  resource,
  pattern: new RegExp(`^${resource.uri.replace(/\{(\w+)\}/g, '(?<$1>[^/]+)')}/?$`, 'i'),
}))

/** The returned `variables` are URL-decoded. `invoke` validates them. */
export function matchResource(uri: string) {
  const match = patterns.find(({ pattern }) => pattern.test(uri))
  if (!match) return undefined
  const entries = Object.entries(match.pattern.exec(uri)?.groups ?? {})
  try {
    const variables = Object.fromEntries(entries.map(([key, value]) => [key, decodeURIComponent(value)]))
    return { resource: match.resource, variables }
  } catch {
    return undefined
  }
}
