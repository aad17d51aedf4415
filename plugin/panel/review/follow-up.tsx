import type { FormEvent } from 'react'
import { Button, ErrorMessage, Section } from '../components.tsx'
import { useDaemon, useMutation } from '../daemon-client.ts'
import { useDraft } from '../drafts.ts'
import { useTaskNavigation } from '../environment.tsx'
import { useMessages } from '../i18n/index.ts'

/** The key changes with the text, so that sending again after a lost response starts no second task. */
const createDraft = (task: string) => ({
  task,
  idempotencyKey: crypto.getRandomValues(new Uint32Array(4)).join('-'),
})

export function FollowUp({ sessionId }: { sessionId: string }) {
  const { followUp: messages } = useMessages().review
  const openTask = useTaskNavigation()
  const { runMutation, busy, problem } = useMutation(useDaemon().callDaemon)
  const [draft, setDraft] = useDraft(`follow-up:${sessionId}`, createDraft(''))
  const handleSubmit = async (event: FormEvent) => {
    event.preventDefault()
    const newTask = await runMutation('followUp', { sessionId, ...draft })
    if (!newTask) return
    setDraft(createDraft(''))
    openTask(newTask.taskId)
  }
  return (
    <Section title={messages.title}>
      <form className="sc-stack" onSubmit={(event) => void handleSubmit(event)}>
        <textarea
          rows={2}
          readOnly={busy}
          aria-label={messages.label}
          placeholder={messages.label}
          value={draft.task}
          onChange={({ target }) => setDraft(createDraft(target.value))}
        />
        <ErrorMessage problem={problem} />
        <span className="sc-end">
          <Button type="submit" disabled={busy || draft.task.trim() === ''}>
            {messages.send}
          </Button>
        </span>
      </form>
    </Section>
  )
}
