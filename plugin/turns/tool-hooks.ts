import { aborted } from 'node:util'
import { findToolDenial } from '../../shared/tool-rules.ts'
import type { CommandRunner } from '../command-runner.ts'
import { logWarning } from '../dsh/access.ts'
import type { Context } from '../dsh/api.ts'
import { PLUGIN_NAME } from '../dsh/versions.ts'
import { MARKER_VARIABLE, type ProcessTracker } from '../process-tracker.ts'
import { ToolConfinement } from '../sandbox/tool-confinement.ts'
import type { TurnMonitorRegistry } from './turn-monitor-registry.ts'

/** Intercepts the tool calls of tasks to reject denied tools, run the prelude and set the process marker. */
export function installToolHooks(
  ctx: Context,
  commands: CommandRunner,
  monitors: TurnMonitorRegistry,
  processes: ProcessTracker,
): void {
  const confinement = new ToolConfinement(
    ctx,
    (agent) => monitors.getRestrictions(agent)?.sandbox,
    (agent) => monitors.findByAgent(agent)?.spillDirectory,
  )
  ctx.on(
    'tools/pre-execute',
    async (call, next) => {
      const { agent, name, signal } = call
      const denial = findToolDenial(monitors.getRestrictions(agent)?.toolRules ?? [], name)
      if (denial) return { kind: 'deny', reason: denial }
      const monitor = monitors.findByAgent(agent)
      if (monitor?.prelude && !monitor.isStopping) {
        monitor.preludePromise ??= commands.run(monitor.prelude).catch(logWarning)
        // The sandbox starts in parallel. If that fails, the tool call reports it.
        const readyPromise = Promise.allSettled([monitor.preludePromise, confinement.startSandbox(call)])
        await Promise.race([readyPromise, aborted(signal, readyPromise)])
      }
      return next()
    },
    { prepend: true },
  )
  ctx.inject(['shellEnv'], (scope) => {
    scope.get('shellEnv')?.register({
      name: PLUGIN_NAME,
      variables: {
        [MARKER_VARIABLE]: { description: 'Marks processes that end with the delegated task. Leave it set.' },
      },
      resolve: ({ agent }) => {
        const monitor = monitors.findByAgent(agent)
        return monitor ? processes.getMarkerEnvironment(monitor.processOwnerId) : {}
      },
    })
  })
}
