import { useEffect, useId, useRef, type FormEvent, type ReactNode } from 'react'
import type { Problem } from '../../../shared/panel.ts'
import { Button, ErrorMessage, type ButtonVariant } from '../components.tsx'
import { useMessages } from '../i18n/index.ts'

interface ConfirmDialogProps {
  text: { title: string; description: string; confirm: string }
  variant: ButtonVariant
  busy: boolean
  problem: Problem | undefined
  onConfirm: () => void
  onClose: () => void
  children?: ReactNode
}

/** A modal dialog. The initial focus is never on the button that confirms. */
export function ConfirmDialog({
  text,
  variant,
  busy,
  problem,
  onConfirm,
  onClose,
  children,
}: ConfirmDialogProps) {
  const messages = useMessages()
  const titleId = useId()
  const dialog = useRef<HTMLDialogElement>(null)
  useEffect(() => {
    dialog.current?.showModal()
    // dsh would also close its settings on Escape.
    dialog.current?.addEventListener('keydown', (event) => event.stopPropagation())
  }, [])
  const handleSubmit = (event: FormEvent) => {
    event.preventDefault()
    if (!busy) onConfirm()
  }
  return (
    <dialog ref={dialog} aria-labelledby={titleId} onClose={onClose}>
      <form className="sc-stack" onSubmit={handleSubmit}>
        <h2 id={titleId}>{text.title}</h2>
        <p>{text.description}</p>
        {children}
        <ErrorMessage problem={problem} />
        <div className="sc-row sc-end">
          <Button onClick={() => dialog.current?.close()}>{messages.close}</Button>
          <Button type="submit" variant={variant} aria-disabled={busy}>
            {text.confirm}
          </Button>
        </div>
      </form>
    </dialog>
  )
}
