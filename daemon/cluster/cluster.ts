import { EventEmitter } from 'node:events'
import { setTimeout as sleep } from 'node:timers/promises'
import { AppError } from '../../shared/errors.ts'
import type { ClusterStatus } from '../../shared/panel.ts'
import { createCaller, type Caller, type Grant } from '../auth/caller.ts'
import type { LiveStatus, TaskCluster } from '../tasks/cluster-port.ts'
import { isLocal, type Task } from '../tasks/task.ts'
import { coalesceCalls } from '../utils/coalesce.ts'
import { waitWithTimeout } from '../utils/timers.ts'
import { createComponents, type ClusterDependencies } from './components.ts'
import { NODES_TOPIC } from './node-directory.ts'
import type { Connection } from './postgres/database.ts'
import { failUnfinishedTasks } from './queue/transitions.ts'
import { RECORDS_TOPIC } from './replication/record-table.ts'
import { OperationRouter } from './routing/operation-router.ts'
import { SessionLocator } from './routing/session-locator.ts'
import { SubmissionRouter } from './routing/submission-router.ts'
import { buildClusterStatus } from './status.ts'

const MAINTENANCE_INTERVAL_MS = 3000
const CLEANUP_INTERVAL_MS = 5 * 60_000
/** After this, a call continues with what the store has. */
const SYNCHRONIZE_TIMEOUT_MS = 2000
/** Exceeds the time for which a frozen node can hold the write lock. */
const PUBLISH_TIMEOUT_MS = 8000

interface Events {
  /** This node may be able to take a shared task. */
  claimable: []
  /** The database has become available or unavailable, or a node has changed its state. */
  statusChanged: []
  tokensChanged: []
  mcpSessionChanged: [sessionId: string]
  subscriptionChanged: [sessionId: string, uri: string]
  /** A client sent another node a message for a call that is open here. */
  mcpMessage: [owner: string, sessionId: string, message: unknown]
}

/** One node's part in a cluster. */
export class Cluster extends EventEmitter<Events> implements TaskCluster {
  readonly router: OperationRouter
  readonly #dependencies: ClusterDependencies
  readonly #components: ReturnType<typeof createComponents>
  readonly #submissions: SubmissionRouter
  readonly #callMcpMessage
  /** Set from a change that a waiting client must see, such as a prompt, until the other nodes are notified. */
  #isReportUrgent = false

  constructor(dependencies: ClusterDependencies, databaseUrl: string) {
    super()
    this.#dependencies = dependencies
    this.#components = createComponents(dependencies, databaseUrl, {
      onTokensChanged: () => this.emit('tokensChanged'),
      onMcpSessionChanged: (sessionId) => this.emit('mcpSessionChanged', sessionId),
      onSubscriptionChanged: (sessionId, uri) => this.emit('subscriptionChanged', sessionId, uri),
    })
    const { link, nodes, peers, queue, sharedChanges } = this.#components
    const { tasks, sessions, directories, repositories } = dependencies
    const routing = { link, nodes, peers, tasks, serveCall: this.#serveCall, synchronize: this.synchronize }
    const sessionLocator = new SessionLocator({ ...routing, events: tasks.events, sessions, queue })
    this.router = new OperationRouter({ ...routing, sessionLocator, sharedChanges })
    this.#submissions = new SubmissionRouter({ ...routing, sessionLocator, directories, repositories })
    this.#callMcpMessage = peers.register({
      name: 'mcpMessage',
      handle: (args: Events['mcpMessage']) => this.emit('mcpMessage', ...args),
    })
    tasks.events.cluster = this
  }

  get nodeName(): string {
    return this.#components.link.nodeName
  }

  get isAvailable(): boolean {
    return this.#components.link.isAvailable
  }

  /** Call before dsh connects, so that no task resumes whose lease this node has lost. */
  async start(): Promise<void> {
    const { store, host } = this.#dependencies
    const { link, nodes, outbox, kinds, replicator, publisher, jobs, leases } = this.#components
    await store.write(() => outbox.enable(kinds))
    this.#subscribe()
    await link.start({
      catchUp: async () => {
        await jobs.start()
        await replicator.pull()
      },
      sendHeartbeat: async (connection: Connection) => {
        await nodes.sendHeartbeat(connection, { shouldNotify: !link.isAvailable })
        // Without dsh no task advances, so their leases may expire.
        if (host.isUp) await leases.renewLeases()
        await nodes.refresh()
      },
    })
    // The first batch has the tokens that this node brings.
    if (link.isAvailable)
      await this.#runWithTimeout(PUBLISH_TIMEOUT_MS, publisher.publishEntries({ isDeferred: true }))
    void this.#runMaintenance()
  }

  async close(): Promise<void> {
    const { link, nodes, jobs, database } = this.#components
    await this.publishPending()
    if (link.isAvailable) await this.#runWithTimeout(SYNCHRONIZE_TIMEOUT_MS, nodes.markStopped())
    link.close()
    await this.#runWithTimeout(SYNCHRONIZE_TIMEOUT_MS, jobs.stop())
    database.close()
  }

  /** Brings the store up to date, so that a client sees on this node what another has acknowledged. Never rejects. */
  readonly synchronize = async (): Promise<void> => {
    const { replicator, nodes } = this.#components
    if (this.isAvailable)
      await this.#runWithTimeout(SYNCHRONIZE_TIMEOUT_MS, Promise.all([replicator.pull(), nodes.refresh()]))
  }

  /** Call before a response, for the same purpose. Never rejects: what remains is published later. */
  readonly publishPending = async (): Promise<void> => {
    const hasChanges = this.#isReportUrgent || this.#components.outbox.listOldest(1).length > 0
    if (hasChanges && this.isAvailable) await this.#runWithTimeout(PUBLISH_TIMEOUT_MS, this.publishChanges())
  }

  /** Resolves when the database has this node's changes. */
  async publishChanges(): Promise<void> {
    this.requireAvailable()
    await Promise.all([this.#components.publisher.flushOutbox(), this.#sendUrgentReport()])
  }

  getStatus(): ClusterStatus {
    return buildClusterStatus({ ...this.#components, events: this.#dependencies.tasks.events })
  }

  async setDraining(name: string, isDraining: boolean): Promise<void> {
    const { nodes } = this.#components
    await nodes.setDraining(nodes.require(name).name, isDraining)
  }

  /** Fails the unfinished tasks that only the node could run. Its shared tasks restart when their leases expire. */
  async removeNode(name: string): Promise<void> {
    const { nodes } = this.#components
    this.requireAvailable()
    if (nodes.isResponding(nodes.require(name).name))
      throw new AppError('conflict', `The node ${name} is running. Drain it and stop it first.`)
    const { repository } = this.#dependencies.tasks.events
    const isAffected = (task: Task) => task.node === name && !task.isShared
    await this.commitShared(() =>
      failUnfinishedTasks(repository, isAffected, `its node ${name} was removed from the cluster`),
    )
    await nodes.remove(name)
  }

  broadcastMcpMessage(...args: Events['mcpMessage']): void {
    for (const { name } of this.#components.nodes.listOthers())
      this.#callMcpMessage(name, args).catch(() => {})
  }

  readonly requireAvailable = () => this.#components.link.requireAvailable()
  readonly commitShared: TaskCluster['commitShared'] = (transition) =>
    this.#components.publisher.commitShared(transition)
  readonly runExclusively: TaskCluster['runExclusively'] = (action) =>
    this.#components.publisher.runExclusively(action)
  readonly uploadResult = (task: Task) => this.#components.sharedChanges.uploadResult(task)
  readonly downloadChanges = (task: Task) => this.#components.sharedChanges.downloadSession(task)
  readonly findNextTask: TaskCluster['findNextTask'] = (canStart) =>
    this.#components.leases.findNextTask(canStart)
  readonly claimTask: TaskCluster['claimTask'] = (...args) => this.#components.leases.claimTask(...args)
  readonly forwardSubmission: TaskCluster['forwardSubmission'] = (...args) =>
    this.#submissions.forwardSubmission(...args)
  readonly forwardCancellation: TaskCluster['forwardCancellation'] = (...args) =>
    this.#submissions.forwardCancellation(...args)
  readonly resolveSessionId = (sessionId: string) => this.#components.queue.resolveSessionId(sessionId)

  findLiveStatus({ id, node, status }: Task): LiveStatus | undefined {
    const { nodes } = this.#components
    if (!node || status !== 'running' || !nodes.isResponding(node)) return undefined
    // A task that has just started is not in the report yet.
    const report = nodes.find(node)?.report
    return report?.tasks[id] ?? { phase: null, isHostUp: report?.isHostUp ?? false }
  }

  describeBlocker(task: Task): string | undefined {
    const { link, nodes } = this.#components
    const needsDatabase =
      !isLocal(task) || (task.isShared && !this.#dependencies.tasks.getTurnStatus(task.id))
    if (!link.isAvailable) return needsDatabase ? "the cluster's database, which is unavailable" : undefined
    if (!task.node || nodes.isResponding(task.node)) return undefined
    return `node ${task.node}, which is not responding${task.isShared ? '; if it stays down, the task starts again on another' : ''}`
  }

  #subscribe(): void {
    const { store, host, tasks } = this.#dependencies
    const { link, nodes, replicator, queue } = this.#components
    const publishReport = () => {
      this.#isReportUrgent = true
      void this.publishPending()
    }
    let nodeStates = ''
    store.on('committed', () => void this.publishPending())
    host.on('up', publishReport).on('down', publishReport)
    tasks.events.on('changed', (task, change) => {
      if (isLocal(task) && (change === 'prompt' || change === 'held')) publishReport()
      else if (!isLocal(task) && queue.find(task.id)?.lease === null)
        queueMicrotask(() => this.emit('claimable'))
    })
    link.on('topic', (topic) => {
      if (topic === RECORDS_TOPIC) void this.#runInBackground(replicator.pull())
      if (topic === NODES_TOPIC) void this.#runInBackground(nodes.refresh())
    })
    link.on('unavailable', () => this.emit('statusChanged'))
    link.on('available', () => {
      void this.publishPending()
      for (const event of ['statusChanged', 'tokensChanged', 'claimable'] as const) this.emit(event)
    })
    nodes.on('refreshed', () => {
      const previousStates = nodeStates
      nodeStates = nodes
        .list()
        .map((node) => `${node.name} ${nodes.getState(node)} ${nodes.isAccepting(node.name)}`)
        .join()
      if (nodeStates !== previousStates)
        for (const event of ['statusChanged', 'claimable'] as const) this.emit(event)
    })
    nodes.on('taskChanged', (id) => {
      const task = tasks.events.find(id)
      if (task && !isLocal(task)) tasks.events.emitChange(task, 'advanced')
    })
  }

  /** Also repeats what a lost notification or a failed statement left undone. */
  async #runMaintenance(): Promise<void> {
    const { link, replicator, leases, table, peers, queue } = this.#components
    for (let cleanedAt = 0; !link.isClosed; await sleep(MAINTENANCE_INTERVAL_MS, undefined, { ref: false })) {
      if (!link.isAvailable) continue
      await this.#runInBackground(Promise.all([replicator.pull(), peers.receiveMessages()]))
      void this.publishPending()
      void this.#runInBackground(this.#publishDeferred())
      if (link.canDetectLoss) await this.#runInBackground(leases.restartLostTasks())
      if (Date.now() - cleanedAt < CLEANUP_INTERVAL_MS) continue
      cleanedAt = Date.now()
      await this.#runInBackground(
        Promise.all([
          table.removeOldDeletions(),
          peers.removeOldMessages(),
          this.#dependencies.store.write(() => queue.removeStaleRedirects()),
        ]),
      )
    }
  }

  readonly #publishDeferred = coalesceCalls(async () => {
    while (await this.#components.publisher.publishEntries({ isDeferred: true }));
  })

  readonly #sendUrgentReport = coalesceCalls(async () => {
    const { nodes, database } = this.#components
    if (!this.#isReportUrgent) return
    this.#isReportUrgent = false
    await nodes.sendHeartbeat(database.pool, { shouldNotify: true })
  })

  readonly #serveCall = async <Result>(
    grant: Grant,
    action: (caller: Caller) => Promise<Result>,
  ): Promise<Result> => {
    const { config, repositories } = this.#dependencies
    await this.synchronize()
    const caller = createCaller({ ...grant, repositoryRoot: repositories.getRoot(grant.identity) }, config())
    return action(caller).finally(this.publishPending)
  }

  /** Never rejects. The link reports an outage of the database. */
  #runInBackground(operation: Promise<unknown>): Promise<unknown> {
    return operation.catch((err: unknown) => {
      const level = err instanceof AppError || this.#components.link.isClosed ? 'debug' : 'error'
      this.#dependencies.log[level]({ err }, 'an operation of the cluster failed, and will be retried')
    })
  }

  async #runWithTimeout(timeoutMs: number, operation: Promise<unknown>): Promise<void> {
    await waitWithTimeout(this.#runInBackground(operation), timeoutMs)
  }
}
