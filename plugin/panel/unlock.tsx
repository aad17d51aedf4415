import { useId, useState, type FormEvent } from 'react'
import type { Problem } from '../../shared/panel.ts'
import { Button, CopyButton, ErrorMessage } from './components.tsx'
import { createDaemonCaller, useMutation } from './daemon-client.ts'
import { useEnvironment } from './environment.tsx'
import { useMessages } from './i18n/index.ts'

export function UnlockForm({ command, loginProblem }: { command: string; loginProblem?: Problem }) {
  const { unlock: messages } = useMessages()
  const { isEmbedded, send, tokenStore } = useEnvironment()
  const id = useId()
  const [input, setInput] = useState('')
  // A character outside ASCII is invalid in a header, and would appear as a lost connection.
  const token = input.trim().replace(/[^ -~]/g, '?')
  const { runMutation, busy, problem } = useMutation(createDaemonCaller(send, token))
  const handleSubmit = async (event: FormEvent) => {
    event.preventDefault()
    if (await runMutation('status', {})) tokenStore.writeToken(token)
  }
  const text = isEmbedded ? messages.embedded : messages.standalone
  return (
    <form className="sc-card sc-narrow" onSubmit={(event) => void handleSubmit(event)}>
      <p>{text.instruction}</p>
      <CopyButton text={isEmbedded ? `${command} token create panel --scope admin` : `${command} ui`} />
      <label htmlFor={id}>{text.label}</label>
      <div className="sc-row">
        <input
          id={id}
          className="sc-grow"
          type="password"
          autoComplete="off"
          aria-invalid={problem !== undefined}
          value={input}
          onChange={({ target }) => setInput(target.value)}
        />
        <Button variant="primary" type="submit" disabled={busy || token === ''}>
          {messages.submit}
        </Button>
      </div>
      <ErrorMessage
        problem={
          problem?.code === 'token' ? { code: 'rejected', message: text.invalid } : (problem ?? loginProblem)
        }
      />
    </form>
  )
}
