import { z } from 'zod'
import type { Scope } from '../auth/caller.ts'
import type { ToolContext, Tool } from '../tools/define.ts'
import type { Topic } from './changes.ts'

export interface Resource<Input extends z.ZodObject = z.ZodObject> {
  /** Has one `{variable}` for each field of `input`. Each variable is a whole path segment. */
  uri: string
  name: string
  description: string
  scope: Scope
  /** If set, the content is the `text` field of the handler's result. Otherwise it is the result as JSON. */
  mimeType?: 'text/markdown'
  input: Input
  /** Returns the topics that may change the content. A subscriber is notified only if its content changed. */
  getTopics(variables: Record<string, string>): Topic[]
  /** The content changes throughout a turn, so notifications are limited to one per `progressIntervalMs`. */
  isVolatile?: boolean
  /** Throws an `AppError` if the resource does not exist. */
  handler(variables: z.output<Input>, context: ToolContext): object | Promise<object>
}

/** By default, a resource is named after its path, requires the scope `read`, and has no variables or topics. */
export function defineResource<Input extends z.ZodObject>(
  resource: Omit<Resource<Input>, 'name' | 'scope' | 'input' | 'getTopics'> & Partial<Resource<Input>>,
): Resource {
  const name = resource.uri.replace('dsh://', '')
  return { name, scope: 'read', input: z.strictObject({}), getTopics: () => [], ...resource }
}

/** Calls the handler of `tool` with `args` and the defaults of its input schema. */
export async function delegateToTool<Input extends z.ZodObject, Output extends object>(
  tool: Tool<Input, Output>,
  args: z.input<Input>,
  context: ToolContext,
): Promise<Output> {
  return tool.handler(tool.input.parse(args), context)
}
