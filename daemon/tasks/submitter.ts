import { createHash, randomUUID } from 'node:crypto'
import { expandPath } from '../../shared/home.ts'
import { canSee, requireActiveToken, type Caller } from '../auth/caller.ts'
import { getEffectiveSandbox, requireSandbox } from '../auth/sandbox-limit.ts'
import { apiName, AppError, buildMessage } from '../../shared/errors.ts'
import { isIsolated } from '../utils/paths.ts'
import { isRetryKey } from '../utils/retry-key.ts'
import type { AuditLog } from '../auth/audit.ts'
import type { ChangeService } from '../changes/change-service.ts'
import { LOCAL_NODE, type Config } from '../config/schema.ts'
import { applyProjectDefaults } from '../project/project-file.ts'
import type { SessionRecord, SessionRegistry } from '../sessions/registry.ts'
import type { TaskEvents } from './events.ts'
import {
  createCandidateRequest,
  createSelectorRequest,
  requireCandidateOptions,
  requireSelectedSession,
} from './candidates.ts'
import { requireValidSchema } from './output-schema.ts'
import type { Binding, SessionBinder } from './session-binder.ts'
import type { SubmitRequest, SubmitResult } from './cluster-port.ts'
import { UNASSIGNED, type Task, type Locking } from './task.ts'
import { addFileList, resolveInputFiles } from './input-files.ts'
import { buildTaskMessage, getTaskTitle } from './messages.ts'
import { requireTask } from './lookup.ts'
import type { NewTask } from './repository.ts'
import { resolveTaskOptions } from './options.ts'
import type { Submission, SubmitKind, TaskRequest } from './documents.ts'

/** The share of `maxQueue` that each token can use even if other tokens have filled the queue. */
const RESERVED_QUEUE_SHARE = 0.01

export const hashText = (text: string) => createHash('sha256').update(text).digest('base64url')

interface Dependencies {
  config: () => Config
  audit: AuditLog
  events: TaskEvents
  registry: SessionRegistry
  changes: ChangeService
  sessionBinder: SessionBinder
}

interface SubmitContext {
  caller: Caller
  submission: Submission
  submitKind: SubmitKind
  binding: Binding
  kind: Task['kind']
  isShared: boolean
}

interface SubmitOptions extends Partial<Pick<SubmitRequest, 'kind' | 'retryOf'>> {
  /** Set if another node has selected this one. */
  isForwarded?: boolean
}

/** Validates new tasks, and adds them to the queue. */
export class TaskSubmitter {
  readonly #dependencies: Dependencies

  constructor(dependencies: Dependencies) {
    this.#dependencies = dependencies
  }

  /** Resolves after the commit. One transaction checks the idempotency key and queue capacity and binds the session. */
  async submit(
    caller: Caller,
    submission: Submission,
    submitKind: SubmitKind,
    { kind = 'task', retryOf = null, isForwarded }: SubmitOptions = {},
  ): Promise<SubmitResult> {
    const { events, sessionBinder } = this.#dependencies
    const { cluster } = events
    const { idempotencyKey, candidates, outputSchema } = submission
    const keyHash = idempotencyKey === undefined ? null : hashText(idempotencyKey)
    const fingerprint = keyHash && computeFingerprint(submission, cluster ? '/' : caller.roots[0])
    const findDuplicate = () => {
      if (retryOf !== null) return events.repository.findRetry(retryOf)
      return keyHash === null ? undefined : this.#findDuplicate(caller, keyHash, fingerprint)
    }

    // Also checked before validation, so that a retry succeeds even if its directory or model no longer exists.
    let duplicate = findDuplicate()
    if (duplicate) return { task: duplicate, deduplicated: true }
    if (submission.files?.length) requireSandbox(caller, 'workspace-write', 'files')
    if (outputSchema) requireValidSchema(outputSchema)
    if (candidates) requireCandidateOptions(submission)
    const dependsOn = submission.dependsOn?.map((id) => requireTask(events, caller, id).id)
    if (!cluster && ![undefined, LOCAL_NODE].includes(submission.node))
      throw new AppError(
        'invalid_input',
        buildMessage`This sidecar is not in a cluster. Leave out ${apiName('node')}.`,
      )
    const forwarded =
      !isForwarded && (await cluster?.forwardSubmission(caller, { submission, submitKind, kind, retryOf }))
    if (forwarded) return forwarded
    const resolved = {
      ...submission,
      sessionId:
        submission.sessionId && (cluster?.resolveSessionId(submission.sessionId) ?? submission.sessionId),
      node: submission.node === LOCAL_NODE ? cluster?.nodeName : submission.node,
      dependsOn,
      idempotencyKey: undefined,
      ...(candidates && { isolate: true }),
    }
    const binding = await sessionBinder.prepareBinding(caller, resolved, submitKind)

    const isShared = kind === 'task' && this.#canRunOnAnyNode(resolved, binding)
    const context = { caller, submission: resolved, submitKind, binding, kind, isShared }

    const insertTasks = () => {
      // A revocation cancels only committed tasks, so it would miss this one.
      requireActiveToken(caller)
      duplicate = findDuplicate()
      // The session can be replaced while this submission waits.
      const { sessionId } = resolved
      if (duplicate || (sessionId && cluster && cluster.resolveSessionId(sessionId) !== sessionId)) return []
      this.#requireQueueCapacity(caller)
      return this.#insertTasks(context, { id: randomUUID(), keyHash, fingerprint, retryOf })
    }
    const onCommit = (tasks: Task[]) => this.#recordSubmission(context, tasks.at(-1))
    const commitTasks = () => events.commitAll('submitted', insertTasks, { isShared, onCommit })
    // During an outage, no other node can accept the task that a retry key belongs to.
    const needsClusterLock =
      cluster &&
      !isShared &&
      (isRetryKey(idempotencyKey) ? cluster.isAvailable : (keyHash ?? retryOf) !== null)
    const addedTasks = await (needsClusterLock ? cluster.runExclusively(commitTasks) : commitTasks())
    const task = addedTasks.at(-1) ?? duplicate
    if (!task) return this.submit(caller, submission, submitKind, { kind, retryOf, isForwarded })
    return { task, deduplicated: addedTasks.length === 0 }
  }

  /** A task stays on this node if it continues work that only this node has. */
  #canRunOnAnyNode({ sessionId, dependsOn = [] }: Submission, { project }: Binding): boolean {
    const { events } = this.#dependencies
    if (!events.cluster || project.repository === undefined) return false
    if (sessionId !== undefined) return events.repository.findLatestInSession(sessionId)?.isShared === true
    return dependsOn
      .flatMap((id) => events.find(id) ?? [])
      .every(({ cwd, isShared }) => isShared || cwd !== project.cwd)
  }

  #recordSubmission({ caller, binding, kind }: SubmitContext, task: Task | undefined): void {
    const { audit, registry } = this.#dependencies
    if (!task) return
    audit.add(caller.name, kind === 'task' ? 'start' : 'compact', {
      taskId: task.id,
      sessionId: task.sessionId,
      cwd: task.cwd,
      repository: binding.project.repository,
      ...registry.get(task.sessionId)?.mode,
    })
  }

  /** Returns the candidates, if there are any, and then the submitted task. */
  #insertTasks(
    context: SubmitContext,
    identity: Pick<NewTask, 'id' | 'keyHash' | 'fingerprint' | 'retryOf'>,
  ): Task[] {
    const { events } = this.#dependencies
    const { caller, submission, submitKind, binding, kind, isShared } = context
    const { candidates: candidateCount = 0, dependsOn = [] } = submission
    const title = submission.title ?? getTaskTitle(submission.task)
    const session = binding.bind(title, isShared)
    const { request, locking } = this.#resolveRequest(context, session)
    if (candidateCount > 0 && request.verify === undefined)
      throw new AppError(
        'invalid_input',
        buildMessage`${apiName('candidates')} selects among attempts that pass, so it needs ${apiName('verify')}. Add a command, such as "npm test".`,
      )
    const inputFiles = submission.files && resolveInputFiles(submission.files, session)
    const message = buildTaskMessage(submission.task, addFileList(submission.context, inputFiles))
    const fields = {
      kind,
      title,
      locking,
      owner: caller.identity,
      caller: caller.name,
      isShared,
      node: isShared ? UNASSIGNED : null,
    }

    const candidates = Array.from({ length: candidateCount }, (_, index) => {
      const row = {
        ...fields,
        id: randomUUID(),
        keyHash: null,
        fingerprint: null,
        retryOf: null,
        candidateOf: identity.id,
      }
      const candidate = this.#insertRow(
        row,
        index === 0 ? session : binding.bind(title, isShared),
        binding,
        dependsOn,
      )
      events.repository.writeTexts(row.id, {
        request: createCandidateRequest(request, candidateCount),
        message,
        inputFiles,
      })
      return candidate
    })
    const dependencyIds = candidateCount > 0 ? candidates.map(({ id }) => id) : dependsOn
    const task = this.#insertRow(
      { ...fields, ...identity, candidateOf: null },
      session,
      binding,
      dependencyIds,
    )
    events.repository.writeTexts(task.id, {
      submission: {
        arguments: { ...submission, cwd: binding.project.repository ? undefined : session.cwd },
        submitKind,
      },
      message,
      ...(candidateCount > 0 ? { request: createSelectorRequest(request) } : { request, inputFiles }),
    })
    return [...candidates, task]
  }

  #resolveRequest(
    { caller, submission, submitKind, binding, kind, isShared }: SubmitContext,
    session: SessionRecord,
  ) {
    const { events, config, changes } = this.#dependencies
    const continuesClone = kind === 'task' && isIsolated(session)
    const previousTask = continuesClone ? events.repository.findLatestInSession(session.sessionId) : undefined
    // The clone of a shared session may be on another node.
    const needsClone = isShared
      ? previousTask && changes.getChangesState(previousTask.id) === 'discarded'
      : continuesClone && changes.clones.repository.find(session.workdir)?.made !== 0
    if (needsClone) changes.clones.require(session.workdir)
    if (previousTask) requireSelectedSession(events, previousTask)
    const previous = previousTask && events.repository.readText(previousTask.id, 'request')
    const canWrite =
      submission.isUpdate ?? (kind === 'task' && getEffectiveSandbox(session.mode, config()) !== 'read-only')
    const { defaults } = binding.project
    const isNewClone = continuesClone && submission.sessionId === undefined
    const options = resolveTaskOptions(
      defaults && canWrite
        ? applyProjectDefaults(submission, defaults, { isNewClone, previous })
        : submission,
      session,
      previous,
    )
    const request: TaskRequest = { ...options, grant: caller.grant, switchModel: binding.switchModel }
    if (isShared)
      request.placement = {
        preferredNode: submission.node,
        originCommit: binding.project.commit,
        predecessorIds: previous?.placement?.predecessorIds ?? [],
        previousSessionIds: [],
        lostNodes: [],
      }
    const locking: Locking =
      !canWrite && !submission.files?.length ? 'none' : submitKind === 'message' ? 'shared' : 'exclusive'
    return { request, locking }
  }

  #insertRow(
    row: Omit<NewTask, 'sessionId' | 'cwd' | 'workdir' | 'provider' | 'model'>,
    session: SessionRecord,
    { switchModel }: Binding,
    dependencyIds: string[],
  ): Task {
    const { events, registry } = this.#dependencies
    const { sessionId, cwd, workdir } = session
    const { provider = null, model = null } = switchModel ?? session.model
    registry.upsert(session)
    const task = events.repository.insert({ ...row, sessionId, cwd, workdir, provider, model })
    events.dependencies.insert(task.id, dependencyIds)
    return task
  }

  #findDuplicate(caller: Caller, keyHash: string, fingerprint: string | null): Task | undefined {
    const existing = this.#dependencies.events.repository.findByKey(caller.identity, keyHash)
    if (!existing || (existing.fingerprint === fingerprint && canSee(caller, existing.task)))
      return existing?.task
    throw new AppError(
      'conflict',
      buildMessage`${apiName('idempotencyKey')} conflict: task ${existing.task.id} was submitted with this key and other arguments. Repeat those exactly, or use a new key.`,
    )
  }

  #requireQueueCapacity({ identity }: Caller): void {
    const { events, config } = this.#dependencies
    const { queued, running } = events.repository.countByStatus()
    const { maxQueue } = config()
    if (queued + running < maxQueue) return
    const ownCounts = events.repository.countByStatus(identity)
    if (ownCounts.queued + ownCounts.running < maxQueue * RESERVED_QUEUE_SHARE) return
    throw new AppError(
      'limit_exceeded',
      `task queue full (${queued + running}/${maxQueue}). Wait for a task to finish, or cancel one, then submit again.`,
    )
  }
}

/** Hashes the arguments that must match for an idempotent retry. `title` and `node` are excluded. */
function computeFingerprint(submission: Submission, defaultDirectory: string | undefined): string {
  const cwd =
    submission.sessionId === undefined && submission.repository === undefined
      ? expandPath(submission.cwd ?? '.', defaultDirectory)
      : undefined
  const fields = Object.entries({ ...submission, cwd, title: undefined, node: undefined }).filter(
    ([, value]) => value !== undefined && value !== false,
  )
  return hashText(JSON.stringify(fields.sort(([a], [b]) => (a < b ? -1 : 1))))
}
