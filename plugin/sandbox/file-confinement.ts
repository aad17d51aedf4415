// dsh's file tools, instruction files and skills use `ctx.fs`, which runs in dsh's own process.
import { resolve } from 'node:path'
import type { Sandbox as SandboxMode } from '../../shared/sessions.ts'
import { requireService, overrideMethods } from '../dsh/access.ts'
import type { Agent, Context, FileSystem, FileTarget, WritePolicy, WriteResult } from '../dsh/api.ts'
import type { Sandbox } from './sandbox.ts'
import { SandboxedFiles } from './sandboxed-files.ts'

/** Returns the sandbox of an agent in `mode`, by default its session's. Undefined if none applies. */
export type SandboxLookup = (agent: Agent | undefined, mode?: SandboxMode) => Sandbox | undefined

/** Gives `ctx.fs` the view of the sandbox of whichever agent it is called for. */
export function confineFiles(ctx: Context, findSandbox: SandboxLookup): void {
  const findCurrentSandbox = (mode?: SandboxMode) =>
    findSandbox(requireService(ctx, 'agents').currentInitiator(), mode)

  ctx.inject(['fs'], (scope) => {
    overrideMethods(scope, 'fs', (original) => {
      const service = requireService(scope, 'fs')
      const host = new Proxy(original, { get: (_, name: keyof FileSystem) => original[name].bind(service) })
      const findFiles = (mode?: SandboxMode) => {
        const sandbox = findCurrentSandbox(mode)
        return sandbox && new SandboxedFiles(sandbox, host)
      }
      const readFile = <Value>(target: FileTarget, operation: (target: FileTarget) => Promise<Value>) =>
        findFiles()?.read(target, operation) ?? operation(target)
      const modifyFiles = async <Targets extends FileTarget[]>(
        targets: [...Targets],
        policy: WritePolicy | undefined,
        operation: (policy: WritePolicy | undefined, ...targets: Targets) => Promise<WriteResult>,
      ) => {
        const runOperation = (hostTargets: FileTarget[], hostPolicy = policy) =>
          operation(hostPolicy, ...(hostTargets as Targets))
        const files = findFiles(policy?.mode)
        if (!files)
          return runOperation(
            findFiles()
              ? await Promise.all(targets.map(({ displayPath }) => host.resolve(displayPath)))
              : targets,
          )
        const result = await files.modify(targets, (staged) =>
          runOperation(staged, { mode: 'danger-full-access' }),
        )
        // dsh's tools recognise only dsh's own error class for a denial.
        return (
          result ??
          runOperation(
            targets.map((target) => ({ ...target, targetKey: '/dev/null/denied' })),
            { mode: 'read-only' },
          )
        )
      }
      const createWriteMethod =
        (name: 'writeText' | 'writeBytes' | 'editText' | 'patchText'): FileSystem[typeof name] =>
        (target, change, options, signal, policy) =>
          modifyFiles([target], policy, (mode, file) => host[name](file, change, options, signal, mode))
      const getAbsolutePath = (path: string, options?: { cwd?: string }) =>
        resolve(options?.cwd ?? process.cwd(), path)

      return {
        resolve: async (path, options) =>
          (path.trim() && findFiles()?.resolve(getAbsolutePath(path, options))) ||
          host.resolve(path, options),
        lstat: (path, options, signal) =>
          findFiles()?.lstat(getAbsolutePath(path, options), signal) ?? host.lstat(path, options, signal),
        stat: (target, signal) => readFile(target, (source) => host.stat(source, signal)),
        readText: (target, signal) => readFile(target, (source) => host.readText(source, signal)),
        readBytes: (target, ...args) => readFile(target, (source) => host.readBytes(source, ...args)),
        readByteRange: (target, ...args) => readFile(target, (source) => host.readByteRange(source, ...args)),
        streamText: async (target, signal) =>
          findFiles()?.streamText(target, signal) ?? host.streamText(target, signal),
        listDir: (target, signal) =>
          findFiles()?.listDirectory(target, signal) ?? host.listDir(target, signal),
        writeText: createWriteMethod('writeText'),
        writeBytes: createWriteMethod('writeBytes'),
        editText: createWriteMethod('editText'),
        patchText: createWriteMethod('patchText'),
        deleteFile: (target, expected, signal, policy) =>
          modifyFiles([target], policy, (mode, file) => host.deleteFile(file, expected, signal, mode)),
        moveFile: (source, destination, options, signal, policy) =>
          modifyFiles([destination, source], policy, (mode, to, from) =>
            host.moveFile(from, to, options, signal, mode),
          ),
      }
    })
  })
}
