// dsh writes oversized output to spill files under /tmp, and does not delete them. These overrides move the
// files of tasks and commands to a directory that is deleted with its owner.
import { mkdirSync } from 'node:fs'
import { overrideMethods, requireService } from '../dsh/access.ts'
import type { Agent, Context, Services } from '../dsh/api.ts'

/** Returns a view of `service` whose processes spill their output to `directory`, which it creates. */
export function withSpillDirectory(service: Services['subprocess'], directory: string): typeof service {
  mkdirSync(directory, { recursive: true, mode: 0o700 })
  return Object.create(service, { internals: { value: { ...service.internals, spillDir: directory } } })
}

/** Redirects the oversized tool results of each agent for which `findDirectory` returns a path. */
export function redirectSpilledResults(
  ctx: Context,
  findDirectory: (agent: Agent | undefined) => string | undefined,
): void {
  ctx.inject(['spillStore'], (scope) => {
    overrideMethods(scope, 'spillStore', (original) => ({
      saveText(input) {
        const root = findDirectory(requireService(ctx, 'agents').currentInitiator())
        return original.saveText.call(root ? Object.create(this, { root: { value: root } }) : this, input)
      },
    }))
  })
}
