import type { FailureMode, Toolset } from '../../config/schema.ts'

/** The query parameters of `/mcp`, which are also the flags of `stdio`. */
export interface EndpointOptions {
  toolset?: Toolset
  failures?: FailureMode
}

const listEntries = ({ toolset, failures }: EndpointOptions) =>
  Object.entries({ toolset, failures }).flatMap(([name, value]): [string, string][] =>
    value ? [[name, value]] : [],
  )

export function formatEndpointUrl(endpoint: string, options: EndpointOptions): string {
  const query = new URLSearchParams(listEntries(options)).toString()
  return query ? `${endpoint}?${query}` : endpoint
}

export const formatStdioFlags = (options: EndpointOptions) =>
  listEntries(options).flatMap(([name, value]) => [`--${name}`, value])
