import { AppError } from '../../shared/errors.ts'
import { quoteValue } from '../utils/parse.ts'
import type { Caller } from '../auth/caller.ts'
import type { Invoke } from '../tools/invoke.ts'
import { describeResource, matchResource } from './index.ts'

/** Throws an `AppError` if `caller` cannot read `uri`. */
export async function readResource(invoke: Invoke, uri: string, caller: Caller) {
  const match = matchResource(uri)
  if (!match) {
    throw new AppError(
      'not_found',
      `Unknown resource ${quoteValue(uri)}. See resources/list and resources/templates/list.`,
    )
  }
  const { resource, variables } = match
  const value = await invoke({ ...resource, name: resource.uri }, variables, caller)
  return {
    uri,
    mimeType: describeResource(resource).mimeType,
    text: resource.mimeType && 'text' in value ? String(value.text) : JSON.stringify(value),
  }
}
