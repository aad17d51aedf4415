import { readdir } from 'node:fs/promises'
import { basename, dirname, join, resolve } from 'node:path'
import { isInsideAny } from '../../shared/paths.ts'
import type { FileSystem, FileTarget, WriteResult } from '../dsh/api.ts'
import { isProtectedGitPath } from './git/protected-paths.ts'
import { isWritableMount } from './mount-table.ts'
import { PathHandle } from './path-handle.ts'
import type { Sandbox } from './sandbox.ts'
import { StagedFile } from './staged-file.ts'

/** No descriptor has this number, so dsh reports its usual error for a missing file. */
const MISSING_PATH = '/proc/self/fd/missing'

/**
 * dsh's file operations in a sandbox's view. A target's `targetKey` is a path inside the sandbox, and
 * `host`, which is dsh's own implementation, gets only descriptors and staged files.
 */
export class SandboxedFiles {
  readonly #sandbox: Sandbox
  readonly #host: FileSystem

  constructor(sandbox: Sandbox, host: FileSystem) {
    this.#sandbox = sandbox
    this.#host = host
  }

  resolve(displayPath: string): FileTarget {
    return { displayPath, targetKey: this.#sandbox.mountTable.resolve(displayPath).path }
  }

  async read<Value>(
    target: FileTarget,
    operation: (hostTarget: FileTarget) => Promise<Value>,
  ): Promise<Value> {
    using handle = this.#open(target.targetKey)
    return await operation({ ...target, targetKey: handle?.path ?? MISSING_PATH })
  }

  async *streamText(target: FileTarget, signal?: AbortSignal): AsyncIterable<string> {
    using handle = this.#open(target.targetKey)
    yield* await this.#host.streamText({ ...target, targetKey: handle?.path ?? MISSING_PATH }, signal)
  }

  async lstat(path: string, signal?: AbortSignal) {
    const parent = this.#sandbox.mountTable.resolve(dirname(path)).path
    const {
      path: sandboxPath,
      mount,
      hostPath,
    } = this.#sandbox.mountTable.locate(join(parent, basename(path)))
    if (!hostPath || mount?.target === sandboxPath) return this.stat(this.resolve(path), signal)
    using handle = this.#open(parent)
    return await this.#host.lstat(`${handle?.path ?? MISSING_PATH}/${basename(path)}`, {}, signal)
  }

  stat(target: FileTarget, signal?: AbortSignal) {
    return this.read(target, (hostTarget) => this.#host.stat(hostTarget, signal))
  }

  listDirectory(target: FileTarget, signal?: AbortSignal) {
    return this.read(target, async (hostTarget) => {
      const names = await readdir(hostTarget.targetKey).catch(() => undefined)
      if (!names) return this.#host.listDir(hostTarget, signal)
      const describeEntry = async (name: string) => {
        const child = {
          ...this.resolve(resolve(target.targetKey, name)),
          displayPath: join(target.displayPath, name),
        }
        return { name, type: 'other', target: child, ...(await this.stat(child, signal)) }
      }
      return Promise.all(names.sort((a, b) => a.localeCompare(b)).map(describeEntry))
    })
  }

  /**
   * dsh writes by path, through a temporary directory that an agent could swap for a symlink. So `operation`
   * runs on staged symlinks to the current files, and its changes to them are then published in order.
   * `targets` starts with the file that is written, if any. Returns undefined unless all are writable.
   */
  async modify(
    targets: FileTarget[],
    operation: (hostTargets: FileTarget[]) => Promise<WriteResult>,
  ): Promise<WriteResult | undefined> {
    this.#sandbox.prepare()
    const files = targets.flatMap((target) => {
      const hostPath = this.#findWritablePath(target)
      return hostPath === undefined ? [] : { target, hostPath }
    })
    if (files.length < targets.length) return undefined
    return this.#sandbox.serializeWrite(async () => {
      // One staged file per path, so that dsh detects a move of a file onto itself.
      const stagedFiles = new Map<string, StagedFile>()
      let result: WriteResult
      try {
        const hostTargets = files.map(({ target, hostPath }) => {
          const staged = stagedFiles.get(hostPath) ?? new StagedFile(hostPath, this.#sandbox.stagingDirectory)
          stagedFiles.set(hostPath, staged)
          return { ...target, targetKey: staged.path }
        })
        result = await operation(hostTargets)
        for (const staged of stagedFiles.values()) await staged.publish()
      } finally {
        for (const staged of stagedFiles.values()) staged.release()
      }
      const version = targets[0] && (await this.stat(targets[0]))?.version
      if (version === undefined) return result
      return result.destination
        ? { ...result, destination: { ...result.destination, version } }
        : { ...result, version }
    })
  }

  #findWritablePath({ targetKey }: FileTarget): string | undefined {
    const { mountTable, policy } = this.#sandbox
    const { mount, hostPath } = mountTable.resolve(targetKey)
    if (!hostPath || !isWritableMount(mount)) return undefined
    return isInsideAny(hostPath, policy.protectedGitRoots) && isProtectedGitPath(hostPath)
      ? undefined
      : hostPath
  }

  #open(sandboxPath: string): PathHandle | undefined {
    const { hostPath } = this.#sandbox.mountTable.resolve(sandboxPath)
    return hostPath === undefined ? undefined : PathHandle.open(hostPath)
  }
}
