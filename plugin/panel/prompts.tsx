import { useEffect, useId, useState } from 'react'
import type { OpenPrompt, TokenCalls } from '../../shared/panel.ts'
import { Button, CopyButton, ErrorMessage, TextBlock } from './components.tsx'
import { escapeControlCharacters } from './control-characters.ts'
import { useDaemon, useMutation, useScope } from './daemon-client.ts'
import { useDraft } from './drafts.ts'
import { getTaskRoute, Link } from './environment.tsx'
import { useMessages } from './i18n/index.ts'

/** Longer than a user's reaction time, so that a click intended for other content cannot answer a prompt. */
const ACTIVATION_DELAY_MS = 700

type Response = Omit<TokenCalls['respond']['args'], 'promptId'>
type Answer = NonNullable<Response['answers']>[number]
type Question = Extract<OpenPrompt, { type: 'question' }>['questions'][number]

/** Oldest first, so that a new prompt moves no other. */
export function Prompts({ prompts }: { prompts: OpenPrompt[] }) {
  return prompts
    .toSorted((a, b) => a.askedAt - b.askedAt)
    .map((prompt, index) => <PromptCard key={prompt.id} prompt={prompt} index={index} />)
}

/** Returns false for `ACTIVATION_DELAY_MS` after the mount, and after each change of `index`. */
function useActivationDelay(index: number): boolean {
  const [activatedIndex, setActivatedIndex] = useState<number>()
  useEffect(() => {
    const timer = setTimeout(() => setActivatedIndex(index), ACTIVATION_DELAY_MS)
    return () => clearTimeout(timer)
  }, [index])
  return activatedIndex === index
}

/** Pretty-prints `json`. Truncated arguments are invalid JSON and are returned unchanged. */
function formatJson(json: string): string {
  try {
    return JSON.stringify(JSON.parse(json), null, 2)
  } catch {
    return json
  }
}

function PromptCard({ prompt, index }: { prompt: OpenPrompt; index: number }) {
  const { prompts: messages, formatDuration } = useMessages()
  const { callDaemon, counters } = useDaemon()
  const { runMutation, busy, problem } = useMutation(callDaemon)
  const questions = prompt.type === 'question' ? prompt.questions : []
  const [answers, setAnswers] = useDraft<Answer[]>(
    `prompt:${prompt.id}`,
    questions.map(({ id }) => ({ id, selected: [] })),
  )
  const canRespond = useScope('approve')
  const isActivated = useActivationDelay(index)
  const isApproval = prompt.type === 'approval'
  const isAnswered = answers.every(({ selected, custom }) => selected.length > 0 || custom?.trim())
  const title = isApproval ? messages.approval(escapeControlCharacters(prompt.toolName)) : messages.question
  const respond = (response: Response) => void runMutation('respond', { promptId: prompt.id, ...response })
  return (
    <fieldset className="sc-card sc-prompt" aria-label={title} disabled={busy || !canRespond}>
      <div className="sc-row">
        <h2 className="sc-grow">{title}</h2>
        {isApproval && prompt.escalation && <span className="sc-tag">{prompt.escalation}</span>}
      </div>
      <Link to={getTaskRoute(prompt.taskId)}>{escapeControlCharacters(prompt.title)}</Link>
      {isApproval && prompt.reason && <p>{escapeControlCharacters(prompt.reason)}</p>}
      {isApproval && prompt.arguments && <TextBlock text={formatJson(prompt.arguments)} />}
      {prompt.argumentsCut && <p className="sc-notice sc-warning">{messages.argumentsTruncated}</p>}
      {questions.map((question, questionIndex) => (
        <QuestionInput
          key={question.id}
          question={question}
          answer={answers[questionIndex]}
          onAnswer={(answer) => setAnswers(answers.with(questionIndex, { id: question.id, ...answer }))}
        />
      ))}
      {!canRespond && <p className="sc-muted">{messages.lacksScope}</p>}
      {canRespond && prompt.canApprove === false && (
        <>
          <p className="sc-muted">{messages.exceedsSandboxLimit}</p>
          <CopyButton text={`${counters.command} approve ${prompt.id}`} />
        </>
      )}
      <ErrorMessage problem={problem} />
      <div className="sc-row">
        <span className="sc-muted sc-grow">
          {prompt.deadline !== undefined && messages.deadline(formatDuration(prompt.deadline - Date.now()))}
        </span>
        <Button disabled={!isActivated} onClick={() => respond({ decision: 'deny' })}>
          {messages.deny}
        </Button>
        <Button
          variant="primary"
          disabled={!isActivated || !isAnswered || prompt.canApprove === false}
          onClick={() => respond(isApproval ? { decision: 'approve' } : { answers })}
        >
          {isApproval ? messages.approve : messages.answer}
        </Button>
      </div>
    </fieldset>
  )
}

interface QuestionInputProps {
  question: Question
  answer: Answer | undefined
  onAnswer: (answer: Omit<Answer, 'id'>) => void
}

/** In a single-select question, an option and free text are mutually exclusive, as in dsh's dialog. */
function QuestionInput({
  question: { question, detail, options = [], multiSelect },
  answer,
  onAnswer,
}: QuestionInputProps) {
  const messages = useMessages().prompts
  const name = useId()
  const { selected = [], custom } = answer ?? {}
  const toggleOption = (label: string, isChecked: boolean) => {
    const others = selected.filter((other) => other !== label)
    onAnswer(
      multiSelect ? { selected: isChecked ? [...others, label] : others, custom } : { selected: [label] },
    )
  }
  return (
    <>
      <p>{escapeControlCharacters(question)}</p>
      {detail && <TextBlock text={detail} />}
      {options.map(({ label, description }) => (
        <label key={label} className="sc-option">
          <input
            type={multiSelect ? 'checkbox' : 'radio'}
            name={name}
            checked={selected.includes(label)}
            onChange={({ target }) => toggleOption(label, target.checked)}
          />
          {escapeControlCharacters(label)}
          <span className="sc-muted">{escapeControlCharacters(description ?? '')}</span>
        </label>
      ))}
      <input
        type="text"
        aria-label={escapeControlCharacters(question)}
        placeholder={messages.customAnswer}
        value={custom ?? ''}
        onChange={({ target }) => onAnswer({ selected: multiSelect ? selected : [], custom: target.value })}
      />
    </>
  )
}
