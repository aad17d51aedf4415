import { useRef, useState } from 'react'
import type { ChangeResult, TaskDetail } from '../../../shared/panel.ts'
import { Button, ErrorMessage, type ButtonVariant } from '../components.tsx'
import { escapeControlCharacters } from '../control-characters.ts'
import { useDaemon, useMutation } from '../daemon-client.ts'
import { useTaskNavigation } from '../environment.tsx'
import { useMessages } from '../i18n/index.ts'
import { isFinished, shortenId } from '../tasks/task-table.tsx'
import { ConfirmDialog } from './confirm-dialog.tsx'

type Action = 'apply' | 'branch' | 'push' | 'update' | 'retry' | 'revert' | 'discard' | 'cancel'

const VARIANTS: Record<Action, ButtonVariant> = {
  apply: 'primary',
  branch: 'default',
  push: 'primary',
  update: 'default',
  retry: 'default',
  revert: 'danger',
  discard: 'danger',
  cancel: 'danger',
}

function listActions(task: TaskDetail): Action[] {
  if (!isFinished(task)) return task.cancelRequested ? [] : ['cancel']
  const { status, isolated, repository, changesState, earlierUnapplied } = task
  const isPending = changesState === 'pending' || earlierUnapplied.length > 0
  const canApply = isolated && (isPending || changesState === 'reverted')
  const availability: Record<Exclude<Action, 'cancel'>, boolean | undefined> = {
    apply: canApply && !repository,
    branch: isPending && !repository,
    push: isPending && repository !== undefined,
    update: isPending,
    retry: status !== 'done' && !task.candidateOf && !task.retriedAs,
    revert: changesState === 'applied' || changesState === 'pending',
    discard: isolated && changesState !== 'discarded' && changesState !== 'applied',
  }
  return (Object.keys(availability) as (keyof typeof availability)[]).filter((action) => availability[action])
}

/** Each action asks for confirmation, since each can change files or use the model. */
export function Actions({ task }: { task: TaskDetail }) {
  const { actions: messages } = useMessages()
  const openTask = useTaskNavigation()
  const { runMutation, busy, problem, clearProblem } = useMutation(useDaemon().callDaemon)
  const [action, setAction] = useState<Action>()
  const [outcome, setOutcome] = useState<{ action: Action; result: ChangeResult }>()
  const { taskId } = task
  const [options, setOptions] = useState({ branch: `dsh/${shortenId(taskId)}`, message: '', force: false })
  const output = useRef<HTMLOutputElement>(null)

  const openDialog = (nextAction: Action) => {
    if (busy) return
    clearProblem()
    setOutcome(undefined)
    setOptions({ ...options, force: false })
    setAction(nextAction)
  }
  const performAction = async (confirmed: Action) => {
    if (confirmed === 'update' || confirmed === 'retry') {
      const newTask = await runMutation(confirmed, { taskId })
      if (newTask) openTask(newTask.taskId)
      return
    }
    const { branch, message, force } = options
    const result = await (confirmed === 'apply'
      ? runMutation('apply', { taskId, force })
      : confirmed === 'branch' || confirmed === 'push'
        ? runMutation('apply', {
            taskId,
            force,
            branch,
            push: confirmed === 'push',
            message: message.trim() || undefined,
          })
        : runMutation(confirmed, { taskId }))
    if (!result) return
    setAction(undefined)
    setOutcome({ action: confirmed, result })
    // The button that had the focus may no longer exist.
    requestAnimationFrame(() => output.current?.focus())
  }

  const isCommit = action === 'branch' || action === 'push'
  const isApply = action === 'apply' || isCommit
  // An earlier task of the session can also be unverified, which only the daemon's response reveals.
  const offersForce =
    options.force || task.status !== 'done' || (problem?.code === 'rejected' && !problem.conflicts)
  return (
    <>
      <div className="sc-row sc-actions">
        {listActions(task).map((name) => (
          <Button
            key={name}
            variant={VARIANTS[name] === 'primary' && task.status !== 'done' ? 'default' : VARIANTS[name]}
            onClick={() => openDialog(name)}
          >
            {messages[name].button}
          </Button>
        ))}
      </div>
      {action ? (
        <ConfirmDialog
          text={{
            ...messages[action],
            description: messages[action].describe(escapeControlCharacters(task.repository ?? task.cwd)),
          }}
          variant={VARIANTS[action] === 'danger' ? 'danger' : 'primary'}
          busy={busy}
          problem={problem}
          onConfirm={() => void performAction(action)}
          onClose={() => setAction(undefined)}
        >
          {isApply && task.earlierUnapplied.length > 0 && (
            <p className="sc-notice sc-warning">{messages.includesEarlier(task.earlierUnapplied.length)}</p>
          )}
          {isCommit && (
            <>
              <label className="sc-stack sc-field">
                {messages.branchName}
                <input
                  type="text"
                  required
                  value={options.branch}
                  onChange={({ target }) => setOptions({ ...options, branch: target.value })}
                />
              </label>
              <label className="sc-stack sc-field">
                {messages.commitMessage}
                <textarea
                  rows={3}
                  placeholder={escapeControlCharacters(task.title)}
                  value={options.message}
                  onChange={({ target }) => setOptions({ ...options, message: target.value })}
                />
              </label>
            </>
          )}
          {isApply && offersForce && (
            <label className="sc-option">
              <input
                type="checkbox"
                checked={options.force}
                onChange={({ target }) => setOptions({ ...options, force: target.checked })}
              />
              {messages.force}
            </label>
          )}
          {isApply && problem?.conflicts && <p>{messages.resolveConflicts}</p>}
        </ConfirmDialog>
      ) : (
        <ErrorMessage problem={problem} />
      )}
      <output ref={output} tabIndex={-1} className="sc-notice sc-success">
        {outcome && <Outcome {...outcome} />}
      </output>
    </>
  )
}

function Outcome({ action, result }: { action: Action; result: ChangeResult }) {
  const { outcomes: messages } = useMessages()
  const { branch, fileCount, pushed, keptIn, warning } = result
  const sentences = [
    action === 'cancel' && messages.cancelRequested,
    action === 'discard' && messages.discarded,
    branch === undefined
      ? fileCount !== undefined && messages.changedFiles(fileCount)
      : messages.committed(branch),
    pushed && messages.pushed,
    keptIn && messages.keptIn(keptIn),
    warning,
  ]
  return escapeControlCharacters(sentences.filter(Boolean).join(' '))
}
