// Redirects the processes that dsh starts for a task into that task's sandbox.
import { AsyncLocalStorage } from 'node:async_hooks'
import type { ChildProcess } from 'node:child_process'
import { subscribe, unsubscribe } from 'node:diagnostics_channel'
import { basename } from 'node:path'
import type { Readable } from 'node:stream'
import { requireService, overrideMethods } from '../dsh/access.ts'
import type { Agent, Context, SpawnSpec } from '../dsh/api.ts'
import type { ConfinedMode, Sandbox } from './sandbox.ts'
import { withSpillDirectory } from './spill-files.ts'

/** Says where the processes of the current tool call or command run. */
export interface ProcessScope {
  /** Undefined for full access, and for dsh's own sandbox. */
  sandbox?: Sandbox
  /** Gives the sandbox for a mode that dsh has decided on. Without it, dsh's own sandbox applies. */
  getSandbox?: (mode: ConfinedMode) => Sandbox
  /** Receives output that exceeds dsh's size limit. Defaults to dsh's directory under /tmp. */
  spillDirectory?: string
}

const currentScope = new AsyncLocalStorage<ProcessScope>()

/** With an empty `scope`, processes run as they do in a person's session. */
export function runInScope<Value>(scope: ProcessScope, run: () => Value): Value {
  return currentScope.run(scope, run)
}

/** `isTaskAgent` tells whether an agent's commands must run in a scope. */
export function confineProcesses(ctx: Context, isTaskAgent: (agent: Agent | undefined) => boolean): void {
  ctx.inject(['sandbox', 'subprocess'], (serviceScope) => {
    overrideMethods(serviceScope, 'sandbox', (original) => ({
      confine(argv, policy, signal) {
        const scope = currentScope.getStore()
        if (!scope?.getSandbox) {
          if (isTaskAgent(requireService(ctx, 'agents').get(policy.sessionId ?? '')))
            throw new Error('A task may start a command only from a tool call.')
          return original.confine.call(this, argv, policy, signal)
        }
        scope.sandbox = scope.getSandbox(policy.mode)
        // `spawn` wraps the command, because it also has to replace the environment.
        return {
          argv,
          enforcement: 'full',
          denialSignatures: ['read-only file system'],
          runnerFailureRules: [],
        }
      },
    }))
    overrideMethods(serviceScope, 'subprocess', (original) => ({
      spawn(spec) {
        const scope = currentScope.getStore()
        // Later dsh versions run git on the host around each turn, to list changed files in the web UI. It would
        // execute commands from a git config that the agent wrote. dsh logs this error, and omits that list.
        const isHostGit = !scope && basename(spec.argv[0] ?? '') === 'git'
        if (isHostGit && isTaskAgent(requireService(ctx, 'agents').currentInitiator()))
          throw new Error("git may not run outside the sandbox in a task's turn.")
        const { sandbox, spillDirectory } = scope ?? {}
        const service = spillDirectory ? withSpillDirectory(this, spillDirectory) : this
        if (!sandbox) return original.spawn.call(service, spec)
        return keepOutputOpen(() => original.spawn.call(service, confineSpec(sandbox, spec)))
      },
      spawnTerminal(spec) {
        const sandbox = currentScope.getStore()?.sandbox
        return original.spawnTerminal.call(this, sandbox ? confineSpec(sandbox, spec) : spec)
      },
    }))
  })
}

function confineSpec(sandbox: Sandbox, spec: SpawnSpec): SpawnSpec {
  const { environment, inheritedVariables } = sandbox.policy
  const variables = Object.entries({
    ...environment,
    ...Object.fromEntries(inheritedVariables.map((name) => [name, process.env[name] ?? environment[name]])),
    ...spec.env,
  }).filter(([, value]) => value !== undefined)
  // nsenter starts on the host, where a library path that the agent can write must not apply.
  const { loader = [], other = [] } = Object.groupBy(variables, ([name]) =>
    name.startsWith('LD_') ? 'loader' : 'other',
  )
  const prefix = loader.length > 0 ? ['/usr/bin/env', ...loader.map((variable) => variable.join('='))] : []
  // dsh merges its own environment into `env`, and drops a variable whose value is undefined.
  const unset = Object.keys(process.env).map((name) => [name, undefined] as const)
  return {
    ...spec,
    argv: sandbox.wrapCommand([...prefix, ...spec.argv], spec.cwd),
    cwd: '/',
    env: Object.fromEntries([...unset, ...other]),
  }
}

/**
 * dsh closes a command's output soon after the command exits. A server that was started with `&` would then
 * die of SIGPIPE at its next log line, so the output is discarded instead, until its last writer exits.
 */
function keepOutputOpen<Value>(spawn: () => Value): Value {
  const children: ChildProcess[] = []
  const collectChild = (message: unknown) => children.push((message as { process: ChildProcess }).process)
  subscribe('child_process', collectChild)
  try {
    return spawn()
  } finally {
    unsubscribe('child_process', collectChild)
    for (const { stdout, stderr } of children) for (const stream of [stdout, stderr]) discardOnDestroy(stream)
  }
}

function discardOnDestroy(stream: Readable | null): void {
  if (!stream) return
  const destroy = stream.destroy.bind(stream)
  stream.destroy = (error) =>
    error || stream.readableEnded ? destroy(error) : stream.removeAllListeners('data').resume()
}
