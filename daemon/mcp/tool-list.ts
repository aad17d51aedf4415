import type { Tool as ListedTool } from '@modelcontextprotocol/server'
import { z } from 'zod'
import { ErrorCode } from '../../shared/errors.ts'
import type { Toolset } from '../config/schema.ts'
import type { Tool } from '../tools/define.ts'

/** Bounds, which normal calls never reach, and defaults, which descriptions state. `invoke` applies both. */
const OMITTED_KEYWORDS = [
  'minLength',
  'maxLength',
  'minItems',
  'maxItems',
  'minimum',
  'maximum',
  'propertyNames',
  'default',
]

const ErrorOutput = z.object({ error: z.string(), errorCode: ErrorCode })

const listingCaches = { all: new WeakMap<Tool, ListedTool>(), core: new WeakMap<Tool, ListedTool>() }

/** Returns the cached `tools/list` entry. It is kept small, since it is in the context of every conversation. */
export function buildToolListing(tool: Tool, toolset: Toolset): ListedTool {
  const listing = listingCaches[toolset].get(tool) ?? {
    name: tool.name,
    title: tool.title,
    description: tool.description,
    inputSchema: buildInputSchema(tool, toolset),
    outputSchema: tool.output && buildOutputSchema(tool.output),
    annotations: buildAnnotations(tool),
  }
  listingCaches[toolset].set(tool, listing)
  return listing
}

/** `readOnlyHint` and `idempotentHint` default to false. */
function buildAnnotations({ effect }: Tool): ListedTool['annotations'] {
  if (effect === 'reads') return { readOnlyHint: true }
  return {
    destructiveHint: effect.destructive,
    ...(effect.repeatable && { idempotentHint: true }),
  }
}

function buildInputSchema(
  { input, advancedArguments = [] }: Tool,
  toolset: Toolset,
): ListedTool['inputSchema'] {
  const schema = z.toJSONSchema(input, {
    io: 'input',
    override: ({ jsonSchema }) => {
      for (const keyword of OMITTED_KEYWORDS) delete jsonSchema[keyword]
      if (jsonSchema.additionalProperties === false) delete jsonSchema.additionalProperties
    },
  })
  delete schema.$schema
  if (toolset === 'core') for (const name of advancedArguments) delete schema.properties?.[name]
  return schema as ListedTool['inputSchema']
}

/**
 * Also accepts an error, because the 1.x TypeScript SDK validates `structuredContent` even with `isError`.
 * A client can keep a schema across an upgrade of the daemon, so it accepts unknown fields and error codes.
 */
function buildOutputSchema(output: z.ZodType): ListedTool['outputSchema'] {
  const variants = [output, ErrorOutput].map((schema) =>
    z.toJSONSchema(schema, {
      override: ({ jsonSchema }) => {
        if (jsonSchema.additionalProperties === false) delete jsonSchema.additionalProperties
        if (jsonSchema.enum?.includes('internal_error')) delete jsonSchema.enum
      },
    }),
  )
  return {
    type: 'object',
    properties: Object.assign({}, ...variants.map(({ properties }) => properties)),
    anyOf: variants.map(({ required }) => ({ required })),
  }
}
