import { join } from 'node:path'
import { z } from 'zod'
import { hashSecret } from './home.ts'

/** One entry of a sandbox's file system. A deeper `target` overrides the entry around it. */
export const Mount = z.discriminatedUnion('kind', [
  /** A host path. `source` is a real path, and one that has become a symlink is not mounted. */
  z.object({ kind: z.literal('read'), target: z.string(), source: z.string() }),
  /** As `read`, but writable unless the mode is `read-only`. With `create`, a missing directory is created. */
  z.object({
    kind: z.literal('write'),
    target: z.string(),
    source: z.string(),
    create: z.boolean().optional(),
  }),
  /** A writable directory that starts empty and belongs to this sandbox alone. */
  z.object({ kind: z.literal('private'), target: z.string() }),
  /** Masks a path inside a host mount with an empty file or directory. Commands read `content`, if it is set. */
  z.object({ kind: z.literal('hidden'), target: z.string(), content: z.string().optional() }),
  z.object({ kind: z.literal('symlink'), target: z.string(), content: z.string() }),
  /** The initial content of a file in a private directory. */
  z.object({ kind: z.literal('file'), target: z.string(), content: z.string() }),
])
export type Mount = z.infer<typeof Mount>

export const NetworkMode = z.enum(['outbound', 'none', 'host'])
export type NetworkMode = z.infer<typeof NetworkMode>

export const NetworkPolicy = z.object({
  mode: NetworkMode,
  /** Ports that are reachable on every address of the host. */
  hostPorts: z.array(z.number()),
  /** For a network that is connected to the host's: its address range, and the input of `ip -batch`. */
  routing: z.object({ subnet: z.string(), rules: z.array(z.string()) }).optional(),
})
export type NetworkPolicy = z.infer<typeof NetworkPolicy>

export const SandboxExecutable = z.enum([
  'bash',
  'bwrap',
  'ip',
  'mount',
  'nsenter',
  'setpriv',
  'slirp4netns',
  'unshare',
])
export type SandboxExecutable = z.infer<typeof SandboxExecutable>

/** Everything that a sandbox allows. The daemon computes it, and the plugin enforces it. */
export const SandboxPolicy = z.object({
  /** Absolute paths, outside every directory that an agent can write. */
  executables: z.record(SandboxExecutable, z.string()),
  mounts: z.array(Mount),
  environment: z.record(z.string(), z.string()),
  /** Names of variables that are copied from dsh's environment, so their values never cross the bridge. */
  inheritedVariables: z.array(z.string()),
  network: NetworkPolicy,
  /** Directories in which the hooks and config of every git repository are read-only. */
  protectedGitRoots: z.array(z.string()),
  /** A repository that contains the working directory, but is outside the roots. Only for a hint. */
  hiddenRepository: z.string().optional(),
  maxMemoryBytes: z.number(),
  maxProcessCount: z.number(),
})
export type SandboxPolicy = z.infer<typeof SandboxPolicy>

/** Holds the private directories of tasks. The plugin creates them, and the daemon deletes them. */
export function getTaskStateRoot(home: string): string {
  return join(home, 'sandboxes', 'tasks')
}

export function getTaskStateDirectory(home: string, taskId: string): string {
  return join(getTaskStateRoot(home), hashSecret(taskId).slice(0, 16))
}

/** Formats a line of command or tool output that names the setting that would allow a denied access. */
export function formatHint(hint: string): string {
  return `[sandbox hint: ${hint}]`
}
